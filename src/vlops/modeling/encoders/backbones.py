"""Vision backbones from timm and transformers, behind one interface: bytes in, tokens out."""

import inspect
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.architecture import PATCHES, Vision
from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import read_json

PATCH_WIDTH = 768


class ImageEncoder(nn.Module):
    """From (images, size, size, 3) bytes to (images, tokens, width). Token 0 sums up the image."""

    tokens: int
    width: int
    # A detector's. Each of its tokens goes on past `width`, with a box and the classes' chances.
    classes: Sequence[str] = ()

    def measure(self, vision: Vision) -> None:
        blank = torch.zeros(1, vision.image_size, vision.image_size, 3, dtype=torch.uint8)
        try:
            with torch.no_grad():
                _, self.tokens, self.width = self.eval()(blank).shape
        except (RuntimeError, ValueError, AssertionError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{vision.backbone} cannot encode images of {vision.image_size} pixels: {error}"
            ) from None


class Normalize(nn.Module):
    """From bytes with the channels last to what a network was trained on."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)

    @classmethod
    def of(cls, folder: Path) -> Self:
        if not (settings := folder / "preprocessor_config.json").is_file():
            raise VlopsError(f"{settings} is missing, so how to normalise pixels is unknown.")
        preprocessor = read_json(settings)
        if not preprocessor.get("do_normalize", True):
            return cls([0.0], [1.0])
        return cls(preprocessor["image_mean"], preprocessor["image_std"])

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std


class Backbone(ImageEncoder):
    """After the first, its tokens are the cells of its map, row by row."""

    def __init__(self, vision: Vision, folder: Path | None) -> None:
        super().__init__()
        self.grid = vision.grid
        if vision.backbone == PATCHES:
            self.network: nn.Module = _patches(vision)
        elif folder is None or "architecture" in read_json(folder / "config.json"):
            self.network = _Timm(vision, folder)
        else:
            self.network = _Transformers(folder, vision.pooled)
        if vision.pooled and not isinstance(self.network, _Transformers):
            raise UsageError("vision.pooled needs a transformers model as the backbone.")
        self.measure(vision)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.to_tokens(self.network(pixels))

    def to_tokens(self, output: Tensor) -> Tensor:
        leading = 0
        if output.ndim == 3:
            side = math.isqrt(output.shape[1])
            leading = output.shape[1] - side**2  # Class and register tokens.
            cells = output[:, leading:].transpose(1, 2).unflatten(2, (side, side))
        else:
            cells = output
        summary = output[:, 0] if leading else cells.mean((2, 3))
        if self.grid and self.grid < cells.shape[-1]:
            cells = F.adaptive_avg_pool2d(cells, self.grid)
        return torch.cat([summary[:, None], cells.flatten(2).transpose(1, 2)], dim=1)


def cell_boxes(tokens: int) -> Tensor:
    """Left, top, right and bottom of each of a backbone's tokens, as shares of the image."""
    edges = torch.linspace(0, 1, math.isqrt(tokens - 1) + 1)
    starts, ends = (torch.cartesian_prod(some, some).flip(1) for some in (edges[:-1], edges[1:]))
    return torch.cat([torch.tensor([[0.0, 0, 1, 1]]), torch.cat([starts, ends], dim=1)])


def _patches(vision: Vision) -> nn.Module:
    side = vision.image_size // (vision.grid or 1)
    width = min(PATCH_WIDTH, 3 * side**2)
    return nn.Sequential(Normalize([0.5], [0.5]), nn.Conv2d(3, width, side, stride=side))


class _Timm(nn.Module):
    def __init__(self, vision: Vision, folder: Path | None) -> None:
        import timm

        super().__init__()
        if folder:
            name, config = f"local-dir:{folder}", read_json(folder / "config.json")
            fixed_size = config["pretrained_cfg"].get("fixed_input_size")
        elif timm.is_model(name := vision.backbone):
            fixed_size = getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False)
        else:
            raise UsageError(f"timm has no architecture named {name!r}.")
        size: dict[str, Any] = {"img_size": vision.image_size} if fixed_size else {}
        self.model = timm.create_model(name, pretrained=bool(folder), num_classes=0, **size)
        self.normalize = Normalize(*(self.model.pretrained_cfg[key] for key in ("mean", "std")))
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model.forward_features(self.normalize(pixels))
        return output.permute(0, 3, 1, 2) if self.channels_last else output


class _Transformers(nn.Module):
    def __init__(self, folder: Path, pooled: bool) -> None:
        super().__init__()
        self.normalize, self.pooled = Normalize.of(folder), pooled
        model = load_transformers_model(folder)
        self.is_detector = model.config.model_type == "detr"
        self.model = getattr(model, "backbone" if self.is_detector else "vision_model", model)
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, pixels: Tensor) -> Tensor:
        images = self.normalize(pixels)
        if self.is_detector:
            last_map, _ = self.model(images, torch.ones_like(images[:, 0]))[-1]
            return last_map
        output = self.model(pixel_values=images, **self.options)
        if self.pooled:
            return torch.cat([output.pooler_output[:, None], output.last_hidden_state], dim=1)
        return output.last_hidden_state


def load_transformers_model(folder: Path, kind: str = "AutoModel") -> Any:
    import transformers

    # It would report every head that the checkpoint has and the bare model does not.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = getattr(transformers, kind).from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise VlopsError(f"The checkpoint in {folder} has no weights for {', '.join(missing[:3])}.")
    return model
