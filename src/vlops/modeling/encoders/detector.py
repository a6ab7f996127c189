"""Regions: a detector's boxes and classes, with the backbone's features inside each box."""

from pathlib import Path
from threading import get_ident

import torch
from torch import Tensor
from torch.nn import functional as F

from vlops.core.architecture import Regions
from vlops.core.errors import UsageError
from vlops.core.files import read_json
from vlops.modeling.encoders.backbones import (
    Backbone,
    ImageEncoder,
    Normalize,
    cell_boxes,
    load_transformers_model,
)

LEAST_SCORE = 0.2
BACKGROUND = "background"


class Detector(ImageEncoder):
    """The first region is the whole image. Detections follow, best first, and then zeros."""

    cells: Tensor

    def __init__(self, backbone: Backbone, regions: Regions, folder: Path, shares_map: bool):
        """`shares_map` says that the backbone is the detector's own, which need not run twice."""
        super().__init__()
        self.shares_map = shares_map
        if read_json(folder / "config.json").get("model_type") != "detr":
            raise UsageError(f"The detector must be a DETR model, and {regions.detector} is not.")
        self.backbone, self.normalize = backbone, Normalize.of(folder)
        self.model = load_transformers_model(folder, "DetrForObjectDetection").requires_grad_(False)
        config = self.model.config
        self.classes = [BACKGROUND, *(config.id2label[n] for n in range(config.num_labels))]
        self.least, self.most = regions.least, min(regions.most, config.num_queries)
        self.tokens, self.width = 1 + self.most, backbone.width
        self.register_buffer("cells", cell_boxes(backbone.tokens), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        # By thread, since the hook also sees the batches that other threads are encoding.
        maps: dict[int, Tensor] = {}
        with self.model.model.backbone.register_forward_hook(
            lambda _, __, stages: maps.update({get_ident(): stages[-1][0]})
        ):
            boxes, chances, kept = self._detect(pixels)
        own = maps[get_ident()]
        tokens = (
            self.backbone.to_tokens(own) if self.shares_map else self.backbone(pixels)
        ).float()
        features = F.normalize(overlaps(boxes, self.cells[1:]), p=1, dim=-1) @ tokens[:, 1:]
        found = torch.cat([features, boxes, chances], dim=-1) * kept[..., None]
        whole = torch.cat([tokens[:, :1], self.cells[:1].expand_as(boxes[:, :1])], dim=-1)
        return torch.cat([F.pad(whole, (0, len(self.classes))), found], dim=1)

    def _detect(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Boxes and ranks in half precision would differ from those that serving finds.
        with torch.autocast(pixels.device.type, enabled=False):
            output = self.model.eval()(pixel_values=self.normalize(pixels))
        chances = output.logits.softmax(dim=-1)
        scores, best = chances[..., :-1].amax(dim=-1).topk(self.most, dim=1)
        kept = (scores > LEAST_SCORE) | (torch.arange(self.most, device=best.device) < self.least)
        boxes = corners(output.pred_boxes).clamp(0, 1)
        background_first = torch.cat([chances[..., -1:], chances[..., :-1]], dim=-1)
        boxes, chances = (
            values.gather(1, best[..., None].expand(-1, -1, values.shape[-1]))
            for values in (boxes, background_first)
        )
        return boxes, chances, kept


def corners(boxes: Tensor) -> Tensor:
    """Of boxes that are given by their centres and sides."""
    centres, sides = boxes[..., :2], boxes[..., 2:]
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=-1)


def overlaps(boxes: Tensor, others: Tensor) -> Tensor:
    """The area that each of (..., n, 4) boxes shares with each of (..., m, 4) others."""
    boxes, others = boxes[..., :, None, :], others[..., None, :, :]
    starts = torch.maximum(boxes[..., :2], others[..., :2])
    ends = torch.minimum(boxes[..., 2:], others[..., 2:])
    return areas(torch.cat([starts, ends], dim=-1))


def areas(boxes: Tensor) -> Tensor:
    sides = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0)
    return sides[..., 0] * sides[..., 1]
