"""A visual codebook: from pixels to a code for each cell, and back.

A code is a few rounded numbers (finite scalar quantisation, Mentzer et al. 2023), so there are no
entries that can fall out of use.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.architecture import Codes, Vision
from vlops.modeling.encoders.backbones import ImageEncoder, Normalize


class Codebook(ImageEncoder):
    """As an encoder, it gives each cell's digits, one-hot. No gradient passes through them."""

    levels: Tensor
    # What each of the one-hot features adds to a cell's code.
    worth: Tensor
    # For each code, its digits, and the same one-hot.
    digits: Tensor
    features: Tensor

    def __init__(self, vision: Vision, codes: Codes) -> None:
        super().__init__()
        assert vision.grid
        self.grid, self.count, self.width = vision.grid, math.prod(codes.levels), sum(codes.levels)
        self.tokens, self._levels = 1 + self.grid**2, codes.levels
        digits = torch.stack(torch.unravel_index(torch.arange(self.count), codes.levels), dim=1)
        worth = [
            digit * math.prod(codes.levels[place + 1 :])
            for place, levels in enumerate(codes.levels)
            for digit in range(levels)
        ]
        buffers = {"levels": torch.tensor(codes.levels), "worth": torch.tensor(worth)}
        buffers |= {"digits": digits, "features": self._one_hot(digits)}
        for name, values in buffers.items():
            self.register_buffer(name, values.float(), persistent=False)

        # The finest two halvings are made at once, as convolutions cost most there.
        side, width, size = vision.image_size // self.grid, codes.channels, len(codes.levels)
        patch = min(4, side)
        halvings = range((side // patch).bit_length() - 1)
        self.encoder = nn.Sequential(
            Normalize([0.5], [0.5]),
            nn.Conv2d(3, width, patch, stride=patch),
            *(
                one
                for _ in halvings
                for one in (_Block(width), nn.Conv2d(width, width, 2, stride=2))
            ),
            _Block(width),
            nn.GroupNorm(1, width),
            nn.Conv2d(width, size, 1),
        )
        self.decoder = nn.Sequential(
            nn.Conv2d(size, width, 1),
            *(_Block(width) for _ in range(2)),
            *(
                one
                for _ in halvings
                for one in (nn.Conv2d(width, 4 * width, 1), nn.PixelShuffle(2), _Block(width))
            ),
            nn.Conv2d(width, 3 * patch**2, 1),
            nn.PixelShuffle(patch),
        )

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return F.pad(self._one_hot(self._levels_of(pixels).round().long()).float(), (0, 0, 1, 0))

    def codes_of(self, features: Tensor) -> Tensor:
        """From what `forward` gives to (images, cells) numbers."""
        return (features[:, 1:] * self.worth).sum(dim=-1).long()

    def features_of(self, codes: Tensor) -> Tensor:
        """The reverse. A code of -1 is hidden."""
        return F.pad(self.features[codes.clamp(min=0)] * (codes >= 0)[..., None], (0, 0, 1, 0))

    def render(self, codes: Tensor) -> Tensor:
        """(images, size, size, 3) values from 0 to 1."""
        return self._pixels_of(self.digits[codes]).clamp(0, 1)

    def reconstruct(self, pixels: Tensor) -> Tensor:
        levels = self._levels_of(pixels)
        return self._pixels_of(levels + (levels.round() - levels).detach())

    def _one_hot(self, digits: Tensor) -> Tensor:
        return torch.cat(
            list(map(F.one_hot, digits.unbind(dim=-1), self._levels, strict=True)), dim=-1
        )

    def _levels_of(self, pixels: Tensor) -> Tensor:
        shares = self.encoder(pixels).float().flatten(2).transpose(1, 2).sigmoid()
        return shares * (self.levels - 1e-3) - (0.5 - 5e-4)

    def _pixels_of(self, digits: Tensor) -> Tensor:
        planes = (2 * digits / (self.levels - 1) - 1).transpose(1, 2).unflatten(2, (self.grid, -1))
        return 0.5 + self.decoder(planes).permute(0, 2, 3, 1).float() / 2


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.GELU(), nn.Conv2d(width, width, 3, padding=1), nn.GELU(), nn.Conv2d(width, width, 1)
        )

    def forward(self, planes: Tensor) -> Tensor:
        return planes + self.layers(planes)
