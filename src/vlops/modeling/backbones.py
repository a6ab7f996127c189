"""Vision backbones from timm and transformers, behind one interface: bytes in, tokens out."""

import inspect
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlops.core.errors import UsageError, VlopsError
from vlops.core.files import read_json
from vlops.core.recipes import Vision


class Backbone(nn.Module):
    """From (images, size, size, 3) bytes to (images, tokens, width).

    The first token sums up the image, and the rest are the cells of its map, row by row.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, vision: Vision, folder: Path | None) -> None:
        super().__init__()
        self.grid = vision.grid
        if folder is None or "architecture" in read_json(folder / "config.json"):
            self.network: _Timm | _Transformers = _Timm(vision, folder)
        else:
            self.network = _Transformers(folder)
        for name, values in (("mean", self.network.mean), ("std", self.network.std)):
            self.register_buffer(name, 255 * torch.tensor(values).view(-1, 1, 1), persistent=False)
        blank = torch.zeros(1, vision.image_size, vision.image_size, 3, dtype=torch.uint8)
        try:
            with torch.no_grad():
                _, self.tokens, self.width = self.eval()(blank).shape
        except (RuntimeError, ValueError, AssertionError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{vision.backbone} cannot encode images of {vision.image_size} pixels: {error}"
            ) from None

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.network((pixels.permute(0, 3, 1, 2).float() - self.mean) / self.std)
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
        self.mean, self.std = (self.model.pretrained_cfg[key] for key in ("mean", "std"))
        self.channels_last = getattr(self.model, "output_fmt", None) == "NHWC"

    def forward(self, images: Tensor) -> Tensor:
        output = self.model.forward_features(images)
        return output.permute(0, 3, 1, 2) if self.channels_last else output


class _Transformers(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        settings = folder / "preprocessor_config.json"
        if not settings.is_file():
            raise VlopsError(f"{settings} is missing, so how to normalise pixels is unknown.")
        preprocessor = read_json(settings)
        normalizes = preprocessor.get("do_normalize", True)
        self.mean = preprocessor["image_mean"] if normalizes else [0.0]
        self.std = preprocessor["image_std"] if normalizes else [1.0]
        model = load_transformers_model(folder)
        self.model = getattr(model, "vision_model", model)
        resizes = "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}

    def forward(self, images: Tensor) -> Tensor:
        return self.model(pixel_values=images, **self.options).last_hidden_state


def load_transformers_model(folder: Path) -> Any:
    import transformers

    # It would report every head that the checkpoint has and the bare model does not.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = transformers.AutoModel.from_pretrained(
        folder,
        use_safetensors=True,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
    )
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise VlopsError(f"The checkpoint in {folder} has no weights for {', '.join(missing[:3])}.")
    return model
