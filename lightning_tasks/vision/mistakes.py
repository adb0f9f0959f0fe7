"""What a validation got wrong, gathered on the device so that the figures need no second pass."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lightning_tasks.runtime import ranks

WORST_KEPT = 24
_THUMBNAIL = 64


class Mistakes:
    """Every pair of label and prediction, and thumbnails of the wrong predictions that were made most surely."""

    def __init__(self) -> None:
        self._pairs: list[Tensor] = []
        self._worst: dict[str, Tensor] = {}

    def add(self, images: Tensor | None, labels: Tensor, probabilities: Tensor) -> None:
        """uint8 (N, C, H, W) images if they are at hand, (N,) labels and (N, classes) probabilities."""
        probability, predicted = probabilities.max(dim=1)
        self._pairs.append(torch.stack([labels, predicted], dim=1))
        sureness, chosen = probability.masked_fill(predicted == labels, -1).topk(min(WORST_KEPT, len(labels)))
        new = {"pairs": self._pairs[-1][chosen], "sureness": sureness}
        if images is not None:
            images = images[chosen]
            if max(images.shape[2:]) > _THUMBNAIL:
                images = F.interpolate(images.float(), _THUMBNAIL, mode="bilinear", antialias=True).round().byte()
            new = {"images": images} | new
        self._worst = _surest([self._worst, new])

    def summary(self) -> dict[str, Any]:
        """Of all ranks, which must call this together. ``counts`` has rows of label, prediction and how often."""
        pairs = torch.cat(self._pairs).tolist() if self._pairs else []
        worst = {name: value.cpu() for name, value in self._worst.items()}
        parts = ranks.gather((Counter(map(tuple, pairs)), worst))
        counts = sorted(sum((part[0] for part in parts), Counter()).items())
        worst = _surest([part[1] for part in parts])
        wrong = {name: value[worst["sureness"] >= 0] for name, value in worst.items()}
        return {"counts": torch.tensor([[*pair, times] for pair, times in counts], dtype=torch.int32), **wrong}


def from_suspects(found: Mapping[str, Tensor], pictures_at: Callable[[list[int]], list[Tensor]]) -> dict[str, Tensor]:
    """The worst mistakes of an evaluation that kept no thumbnails, as it saw features alone."""
    wrong = found["suspects"][found["doubt"] > 0][:WORST_KEPT]
    pictures = pictures_at(wrong[:, 0].tolist())
    images = torch.stack(pictures) if pictures else torch.empty(0, 3, _THUMBNAIL, _THUMBNAIL, dtype=torch.uint8)
    return {"images": images, "pairs": wrong[:, 1:], "sureness": torch.full((len(wrong),), torch.nan)}


def _surest(parts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    parts = [part for part in parts if part]
    if not parts:
        return {}
    # A user's loader may change the images' size from batch to batch.
    parts = [part for part in parts if "images" not in part or part["images"].shape[1:] == parts[0]["images"].shape[1:]]
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    order = joined["sureness"].argsort(descending=True, stable=True)[:WORST_KEPT]
    return {name: value[order] for name, value in joined.items()}
