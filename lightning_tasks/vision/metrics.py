"""An evaluation's results: the per-class scores, the most confident mistakes and the doubtful labels."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional import classification

from lightning_tasks.datamodules.vision.preprocessing import resized
from lightning_tasks.runtime import ranks
from lightning_tasks.vision import calibration
from lightning_tasks.vision.losses import as_rows

MOST_SCORED_CLASSES = 5000  # torchmetrics counts every pair of classes
Tensors = dict[str, Tensor]
_WORST_KEPT = 24
_THUMBNAIL = 128
_JACKKNIFE_PARTS = 20
MOST_SUSPECTS = 10_000  # a checkpoint holds them
NO_CLASS = -1
_CLASS_SCORES = (classification.precision, classification.recall, classification.f1_score)


class Outcomes:
    """Each evaluated image's result. The results stay on the device until the evaluation ends."""

    def __init__(self) -> None:
        self._batches: dict[int, Tensors] = {}

    def add(self, batch_index: int, logits: Tensor, targets: Tensor, is_binary: bool = False) -> None:
        """Note a batch. With ``is_binary``, as for all multi-label data, each logit says yes or no by itself."""
        probabilities = logits.sigmoid() if is_binary else logits.softmax(dim=1)
        doubt, pairs = suspects_of(probabilities, targets)
        results = {"doubt": doubt, "pairs": pairs}
        if targets.dim() > 1:
            results |= {"logits": logits.float(), "targets": targets.bool()}
        else:
            results |= dict(zip(("confidence", "predicted"), probabilities.max(dim=1), strict=True), targets=targets)
            results |= {} if is_binary else {"summary": calibration.softmax_summary(logits, targets)}
        self._batches[batch_index] = results

    def gathered(self, positions: Callable[[int, int], list[int]] | None) -> Tensors:
        """Return the results of all ranks, which must call this together.

        ``positions`` gives a batch's places in the data from its index and length.
        """
        of_rank = [
            {name: part.cpu() for name, part in batch.items()}
            | ({} if positions is None else {"positions": torch.tensor(positions(index, len(batch["doubt"])))})
            for index, batch in self._batches.items()
        ]
        if not (parts := [part for shard in ranks.gather(of_rank) for part in shard]):
            return {}
        found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        if "positions" in found:  # so that nothing depends on the number of ranks
            found = {name: part[found["positions"].argsort()] for name, part in found.items()}
        return found


def temperature_of(found: Tensors) -> float:
    """Return the temperature that suits these images best. Sigmoids for one label an image are left as they are."""
    if "logits" in found:
        return calibration.sigmoid_temperature(found["logits"], found["targets"])
    return calibration.softmax_temperature(found["summary"]) if "summary" in found else 1.0


def calibrated(found: Tensors, temperature: float) -> Tensors:
    """Return the results with their probabilities at a temperature, as ``summary_of`` takes them."""
    found = dict(found)
    if "logits" in found:
        found["probabilities"] = (found.pop("logits") / temperature).sigmoid()
    if "summary" in found:
        found["confidence"] = calibration.softmax_confidence(found.pop("summary"), temperature)
    return found


def summary_of(found: Tensors, classes: int, thresholds: Tensor | None) -> tuple[dict[str, float], Tensors]:
    """Return the metrics and tables. Without ``thresholds``, each class of several gets the one with the best F1."""
    if not found:
        return {}, {}
    metrics, tables = _of_several(found, thresholds) if "probabilities" in found else _of_one(found, classes)
    if "positions" in found:
        order = found["doubt"].argsort(descending=True, stable=True)[:MOST_SUSPECTS]
        suspects = torch.cat([found["positions"][:, None], found["pairs"]], dim=1)
        tables |= {"suspects": suspects[order].int(), "doubt": found["doubt"][order].float()}
    return metrics, tables


def jackknife_parts(
    found: Tensors, classes: int, metrics: dict[str, float], thresholds: Tensor | None
) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the sizes and the scores of parts of the images, for the metrics that are no mean over images.

    A part's score is what the metric loses without it, scaled so that the parts spread as independent ones would.
    """
    images = len(found["doubt"]) if found else 0
    if (parts := min(images, _JACKKNIFE_PARTS)) < 2:
        return
    names = [name for name in ("map", "f1", "balanced_accuracy") if name in metrics]
    part_of = torch.randperm(images, generator=torch.Generator().manual_seed(0)) % parts
    rests = [{name: each[part_of != part] for name, each in found.items()} for part in range(parts)]
    without = torch.tensor([[*map(summary_of(rest, classes, thresholds)[0].get, names)] for rest in rests])
    for size, gains in zip(part_of.bincount().tolist(), (parts - 1) * (without.mean(dim=0) - without), strict=True):
        yield size, {name: metrics[name] + gain for name, gain in zip(names, gains.tolist(), strict=True)}


def _of_one(found: Tensors, classes: int) -> tuple[dict[str, float], Tensors]:
    """Return the metrics and tables where each image has one label."""
    predicted, labels, confidence = found["predicted"], found["targets"], found["confidence"].float().nan_to_num()
    error = classification.binary_calibration_error(confidence, predicted == labels, validate_args=False)
    metrics = {"calibration_error": error.item()}
    pairs, times = torch.stack([labels, predicted], dim=1).unique(dim=0, return_counts=True)
    tables = {"counts": torch.cat([pairs, times[:, None]], dim=1).int()}
    if "positions" in found:
        worst = surest_mistakes(labels, predicted, confidence)
        tables |= {"positions": found["positions"][worst.pop("rows")], **worst}
    if not 2 <= (classes := max(classes, int(predicted.max()) + 1)) <= MOST_SCORED_CLASSES:
        return metrics, tables
    options: dict[str, Any] = {"task": "multiclass", "num_classes": classes, "average": None, "validate_args": False}
    scores = torch.stack([score(predicted, labels, **options) for score in _CLASS_SCORES], dim=1)
    counts = labels.bincount(minlength=classes)
    _, recall, f1 = scores[counts > 0].mean(dim=0).tolist()
    tables["class_scores"] = torch.cat([counts[:, None], scores], dim=1)
    return metrics | {"balanced_accuracy": recall, "f1": f1}, tables


def _of_several(found: Tensors, thresholds: Tensor | None) -> tuple[dict[str, float], Tensors]:
    """Return the metrics and tables where an image may have several labels."""
    probabilities, targets = found["probabilities"].nan_to_num(), found["targets"].long()
    columns, counts = list(zip(probabilities.T, targets.T, strict=True)), targets.sum(dim=0)
    if thresholds is None:
        thresholds = torch.tensor([_best_threshold(*column) for column in columns])
    options: dict[str, Any] = {"task": "multilabel", "num_labels": len(columns), "average": None}
    predicted = (probabilities >= thresholds).long()
    scores = [score(predicted, targets, validate_args=False, **options) for score in _CLASS_SCORES]
    precisions = [
        float(classification.binary_average_precision(*column)) if column[1].any() else 0 for column in columns
    ]
    table = torch.stack([counts, *scores, torch.tensor(precisions), thresholds], dim=1)
    error = classification.binary_calibration_error(probabilities.flatten(), targets.flatten(), validate_args=False)
    f1, mean_precision = table[counts > 0][:, 3:5].mean(dim=0).nan_to_num().tolist()
    metrics = {"map": mean_precision, "f1": f1, "calibration_error": error.item()}
    return metrics, {"class_scores": table, "thresholds": thresholds}


def _best_threshold(probabilities: Tensor, targets: Tensor) -> float:
    """Return the threshold with the best F1, halfway between the last image that passes and the next."""
    if not targets.any():
        return 0.5
    precision, recall, edges = classification.binary_precision_recall_curve(probabilities, targets)
    best = int((precision * recall / (precision + recall))[:-1].nan_to_num().argmax())
    edges = edges.reshape(-1)
    return float(edges[best] + (edges[best - 1] if best else 0)) / 2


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
    return worst | {"images": thumbnails(images)}


def thumbnails(images: Sequence[Tensor]) -> Tensor:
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
    values = torch.cat([part.values.cpu() for part in parts.values()])
    targets = torch.cat([part.targets.cpu() for part in parts.values()])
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
