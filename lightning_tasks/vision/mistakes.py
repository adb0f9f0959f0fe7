"""A classifier's most confident mistakes, and the labels that are likely to be wrong."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_tasks.datamodules.vision.preprocessing import resized
from lightning_tasks.vision.losses import as_rows

_WORST_KEPT = 24
_THUMBNAIL = 128
MOST_SUSPECTS = 10_000  # a checkpoint holds them
NO_CLASS = -1


def surest_mistakes(labels: Tensor, predicted: Tensor, confidence: Tensor) -> dict[str, Tensor]:
    """Return the most confident mistakes: their ``rows``, ``pairs`` of label and prediction, and ``sureness``."""
    wrong = (labels != predicted).nonzero()[:, 0]
    rows = wrong[confidence[wrong].argsort(descending=True, stable=True)[:_WORST_KEPT]]
    return {"rows": rows, "pairs": torch.stack([labels, predicted], dim=1)[rows], "sureness": confidence[rows]}


def mistakes_in(batches: Iterable[tuple[Tensor, Tensor, Tensor]]) -> dict[str, Tensor]:
    """Return the most confident mistakes with their ``images``, from batches of images, labels and probabilities."""
    images: list[Tensor] = []
    worst = {"pairs": torch.empty(0, 2, dtype=torch.int64), "sureness": torch.empty(0)}
    for batch, labels, probabilities in batches:
        confidence, predicted = probabilities.float().max(dim=1)
        pairs = torch.cat([worst["pairs"], torch.stack([labels, predicted], dim=1)])
        worst = surest_mistakes(pairs[:, 0], pairs[:, 1], torch.cat([worst["sureness"], confidence]))
        images += list(batch)
        images = [images[row] for row in worst["rows"].tolist()]
    return worst | {"images": _thumbnails(images)}


def with_images(worst: Mapping[str, Tensor], images_at: Callable[[list[int]], list[Tensor]]) -> dict[str, Tensor]:
    """Return an evaluation's most confident mistakes, with the ``images`` at their ``positions`` in the data."""
    return {**worst, "images": _thumbnails(images_at(worst["positions"].tolist()))}


def _thumbnails(images: Sequence[Tensor]) -> Tensor:
    """Stack images at one small size, since a user's loader may change the size from batch to batch."""
    if not images:
        return torch.empty(0, 3, _THUMBNAIL, _THUMBNAIL, dtype=torch.uint8)
    height, width = (min(side, _THUMBNAIL) for side in images[0].shape[1:])
    return torch.stack([resized(image, height, width, "bilinear") for image in images])


def suspects_of(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return how doubtful each image's label is, and (N, 2) pairs of the doubted class and the suggested one.

    With several labels it is the one yes or no that the (N, classes) scores are furthest from.
    """
    if targets.dim() > 1:
        doubt, label = (scores - targets).abs().max(dim=1)
        is_given = targets.gather(1, label[:, None])[:, 0] > 0
        return doubt, torch.stack([label.where(is_given, NO_CLASS), label.where(~is_given, NO_CLASS)], dim=1)
    runner_up, other = scores.scatter(1, targets[:, None], -torch.inf).max(dim=1)
    return runner_up - scores.gather(1, targets[:, None])[:, 0], torch.stack([targets, other], dim=1)


def judged_by_the_others(data: Any, classes: int) -> tuple[list[str], Tensor, Tensor]:
    """Return the paths, doubts and pairs of the most doubtful labels among all images with cached features."""
    parts = data.features
    values, targets = (
        torch.cat([part.values for part in parts.values()]),
        torch.cat([part.targets for part in parts.values()]),
    )
    doubt, pairs = suspects_of(left_out_scores(values, as_rows(targets, torch.empty(len(targets), classes))), targets)
    paths = [path for stage, part in parts.items() for path in data.names_at(stage, part.positions.tolist())]
    order = doubt.argsort(descending=True, stable=True)[:MOST_SUSPECTS]
    return [paths[place] for place in order.tolist()], doubt[order], pairs[order]


def left_out_scores(features: Tensor, rows: Tensor) -> Tensor:
    """Return each image's (N, classes) scores under a ridge regression that was fitted to all the other images.

    A head learns its few training images by heart, wrong labels too, so its own scores would doubt none.
    """
    rows, centred = rows.double(), (features - features.mean(dim=0)).double()
    strengths, axes = torch.linalg.eigh(centred.T @ centred)
    turned, means = centred @ axes, rows.mean(dim=0)
    pulls = turned.T @ (rows - means)

    def left_out(ridge: Tensor) -> Tensor:
        shrunk = turned / (strengths + ridge)
        leverage = (shrunk * turned).sum(dim=1, keepdim=True) + 1 / len(rows)
        return rows - (rows - means - shrunk @ pulls) / (1 - leverage)

    tried = map(left_out, strengths.mean().clamp(min=1e-12) * torch.logspace(-2, 2, 9))
    return min(tried, key=lambda scores: (scores - rows).square().mean().item()).float()
