"""Collecting each image's result in an evaluation, and computing the per-class scores from them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics.functional import classification

from lightning_tasks.runtime import ranks
from lightning_tasks.vision.mistakes import MOST_SUSPECTS, surest_mistakes, suspects_of

MOST_SCORED_CLASSES = 5000  # torchmetrics counts every pair of classes
Tensors = dict[str, Tensor]


class Outcomes:
    """Each evaluated image's result. The results stay on the device until the evaluation ends."""

    def __init__(self) -> None:
        self._batches: dict[int, Tensors] = {}

    def add(self, batch_index: int, probabilities: Tensor, targets: Tensor) -> None:
        doubt, pairs = suspects_of(probabilities, targets)
        results = {"doubt": doubt, "pairs": pairs}
        if targets.dim() > 1:
            results |= {"probabilities": probabilities.float(), "targets": targets.bool()}
        else:
            results |= dict(zip(("confidence", "predicted"), probabilities.max(dim=1), strict=True), targets=targets)
        self._batches[batch_index] = results

    def summary(
        self, classes: int, positions: Callable[[int, int], list[int]] | None, thresholds: Tensor | None
    ) -> tuple[dict[str, float], Tensors]:
        """Return the metrics and tables over all ranks, which must call this together.

        Args:
            classes: The number of classes.
            positions: Returns the positions of a batch's images from its index and length, if they are known.
            thresholds: Each class's threshold, for several labels. None chooses those with the best F1.
        """
        of_rank = [
            {name: part.cpu() for name, part in batch.items()}
            | ({} if positions is None else {"positions": torch.tensor(positions(index, len(batch["doubt"])))})
            for index, batch in self._batches.items()
        ]
        if not (parts := [part for shard in ranks.gather(of_rank) for part in shard]):
            return {}, {}
        found = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        if "positions" in found:  # so that nothing depends on the number of ranks
            found = {name: part[found["positions"].argsort()] for name, part in found.items()}
        metrics, tables = _of_several(found, thresholds) if "probabilities" in found else _of_one(found, classes)
        if "positions" in found:
            order = found["doubt"].argsort(descending=True, stable=True)[:MOST_SUSPECTS]
            suspects = torch.cat([found["positions"][:, None], found["pairs"]], dim=1)
            tables |= {"suspects": suspects[order].int(), "doubt": found["doubt"][order].float()}
        return metrics, tables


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
    functions = (
        classification.multiclass_precision,
        classification.multiclass_recall,
        classification.multiclass_f1_score,
    )
    scores = torch.stack(
        [score(predicted, labels, classes, average=None, validate_args=False) for score in functions], 1
    )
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
    functions = (
        classification.multilabel_precision,
        classification.multilabel_recall,
        classification.multilabel_f1_score,
    )
    scores = [
        score((probabilities >= thresholds).long(), targets, len(columns), average=None, validate_args=False)
        for score in functions
    ]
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
