"""The losses. Each takes a network's outputs with integer labels or rows of class weights, and returns their mean."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.runtime.ranks import rank_and_world_size

_LARGEST_COSINE = 1 - 1e-7


def as_rows(targets: Tensor, like: Tensor) -> Tensor:
    """Return labels as one-hot rows shaped like ``like``. ``F.one_hot`` would read their range from the device."""
    if targets.dim() > 1:
        return targets.to(like.dtype)
    return torch.zeros_like(like).scatter_(1, targets[:, None], 1)


def top_hits(logits: Tensor, labels: Tensor) -> Tensor:
    """Return how many images have a correct label at the highest score, and how many among the five highest."""
    best = logits.topk(min(5, logits.shape[1])).indices
    hits = best == labels[:, None] if labels.dim() == 1 else labels.gather(1, best) >= 0.5
    return torch.stack([hits[:, 0].sum(), hits.any(dim=1).sum()])


class Criterion(nn.Module):
    """The base of the named losses. It also wraps any ``loss`` module, which with ``one_hot`` gets rows for labels."""

    _smoothing: Tensor  # as a Python number, a stage's new value would compile the step anew

    def __init__(self, loss: nn.Module | None = None, one_hot: bool = False) -> None:
        super().__init__()
        self.loss: Any = loss
        self.one_hot = one_hot
        self.register_buffer("_smoothing", torch.zeros(()), persistent=False)

    @property
    def smoothing(self) -> float:
        """The fraction of each target that is spread evenly over the classes."""
        return float(self._smoothing)

    @smoothing.setter
    def smoothing(self, fraction: float) -> None:
        self._smoothing.fill_(fraction)

    def outputs_for(self, classes: int) -> int:
        """Prepare for N classes, and return the number of outputs that the network must have."""
        return classes

    def logits(self, outputs: Tensor) -> Tensor:
        """Return a score for each class. A wrapped loss that takes embeddings must have a method of this name."""
        return self.loss.logits(outputs) if hasattr(self.loss, "logits") else outputs

    def mass(self, labels: Tensor) -> Tensor | int:
        """Return what the batch's sum was divided by, so that the means of batches can be added up exactly."""
        weights = getattr(self.loss, "weight", None) if isinstance(self.loss, nn.CrossEntropyLoss) else None
        return len(labels) if weights is None or self.one_hot else weights[labels].sum()

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.loss(outputs, as_rows(targets, self.logits(outputs)) if self.one_hot else targets)

    def _cross_entropy(self, logits: Tensor, targets: Tensor, weight: Tensor | None = None) -> Tensor:
        rows = as_rows(targets, logits)
        smoothed = rows * (1 - self._smoothing) + self._smoothing / rows.shape[1]
        total = F.cross_entropy(logits, smoothed, weight, reduction="sum")
        return total / (len(rows) if weight is None else (rows @ weight).sum())


class CrossEntropy(Criterion):
    """Cross-entropy with label smoothing and a ``weight`` for each class, which also holds for mixed targets.

    The logits are first scaled to length 1 with ``normalize``, and then divided by ``temperature``.
    """

    weight: Tensor | None

    def __init__(
        self, weight: Sequence[float] | None = None, temperature: float | None = None, normalize: bool = False
    ) -> None:
        super().__init__()
        if weight is not None and (isinstance(weight, str) or not isinstance(weight, Sequence)):
            raise SettingError("weight", f"got {weight!r}; give a list with a number for each class.")
        weights = None if weight is None else torch.tensor([checks.number("weight", w, above=0) for w in weight])
        self.register_buffer("weight", weights, persistent=False)
        self.temperature = checks.optional_positive("temperature", temperature)
        self.normalize = checks.flag("normalize", normalize)

    def outputs_for(self, classes: int) -> int:
        if self.weight is not None and len(self.weight) != classes:
            raise SettingError(
                "criterion_args.weight", f"has {len(self.weight)} numbers; give {classes}, one per class."
            )
        return classes

    def logits(self, outputs: Tensor) -> Tensor:
        logits = F.normalize(outputs, dim=1) if self.normalize else outputs
        return logits if self.temperature is None else logits / self.temperature

    def mass(self, labels: Tensor) -> Tensor | int:
        return len(labels) if self.weight is None else self.weight[labels].sum()

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._cross_entropy(self.logits(outputs), targets, self.weight)


class BinaryCrossEntropy(CrossEntropy):
    """Binary cross-entropy for each class. ``weight`` is that of the positives, and smoothing is ignored.

    With ``threshold``, a class that has more than that fraction of a mixed image counts as wholly there, as in timm.
    """

    def __init__(
        self,
        weight: Sequence[float] | None = None,
        temperature: float | None = None,
        normalize: bool = False,
        threshold: float | None = None,
    ) -> None:
        super().__init__(weight, temperature, normalize)
        self.threshold = None if threshold is None else checks.probability("threshold", threshold)

    def mass(self, labels: Tensor) -> int:
        return len(labels)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        rows = as_rows(targets, outputs)
        rows = rows if self.threshold is None else (rows > self.threshold).to(rows)
        return F.binary_cross_entropy_with_logits(self.logits(outputs), rows, pos_weight=self.weight)


class MarginCriterion(Criterion):
    """Cross-entropy of ``scale`` times the cosines between an embedding and a learned direction for each class.

    A subclass makes the true class's cosine harder to get. For mixed targets each class gets a part of that margin.
    """

    scale: Any

    def __init__(self, embedding_size: int, margin: float) -> None:
        super().__init__()
        self.margin = checks.number("margin", margin, at_least=0)
        self.weight = nn.Parameter(torch.empty(0, checks.count("embedding_size", embedding_size)))

    def outputs_for(self, classes: int) -> int:
        self.weight = nn.Parameter(nn.init.xavier_uniform_(self.weight.new_empty(classes, self.weight.shape[1])))
        return self.weight.shape[1]

    def cosines(self, embeddings: Tensor) -> Tensor:
        return F.linear(F.normalize(embeddings), F.normalize(self.weight)).clamp(-_LARGEST_COSINE, _LARGEST_COSINE)

    def with_margin(self, cosines: Tensor) -> Tensor:
        return torch.cos(cosines.acos() + self.margin) if self.margin else cosines

    def logits(self, outputs: Tensor) -> Tensor:
        return self.scale * self.cosines(outputs)

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self._loss(self.cosines(outputs), targets)

    def _loss(self, cosines: Tensor, targets: Tensor) -> Tensor:
        harder = torch.lerp(cosines, self.with_margin(cosines), as_rows(targets, cosines))
        return self._cross_entropy(self.scale * harder, targets)


class ArcFace(MarginCriterion):
    """The margin ``cos(theta + margin)`` (Deng et al. 2019, arXiv:1801.07698)."""

    def __init__(self, embedding_size: int = 512, scale: float = 64.0, margin: float = 0.5) -> None:
        super().__init__(embedding_size, margin)
        self.scale = checks.number("scale", scale, above=0)


class CosFace(ArcFace):
    """The margin ``cos(theta) - margin`` (Wang et al. 2018, arXiv:1801.09414)."""

    def __init__(self, embedding_size: int = 512, scale: float = 30.0, margin: float = 0.4) -> None:
        super().__init__(embedding_size, scale, margin)

    def with_margin(self, cosines: Tensor) -> Tensor:
        return cosines - self.margin


class SphereFace(ArcFace):
    """The margin ``cos(margin * theta)`` (Liu et al. 2017, arXiv:1704.08063)."""

    def __init__(self, embedding_size: int = 512, scale: float = 64.0, margin: float = 1.35) -> None:
        super().__init__(embedding_size, scale, margin)

    def with_margin(self, cosines: Tensor) -> Tensor:
        return torch.cos(self.margin * cosines.acos())


class AdaCos(MarginCriterion):
    """A cosine loss whose scale follows the training batches of all ranks (Zhang et al. 2019, arXiv:1905.00292).

    ``scale = ln B / cos T``, where B is a running mean of the wrong classes' summed ``exp(logit)`` and T one of the
    true class's angle. ``margin`` is ArcFace's.
    """

    wrong_mass: Tensor
    true_angle: Tensor

    def __init__(self, embedding_size: int = 512, momentum: float = 0.95, margin: float = 0.0) -> None:
        super().__init__(embedding_size, margin)
        self.momentum = checks.probability("momentum", momentum)
        for name, start in (("scale", 10.0), ("wrong_mass", 1000.0), ("true_angle", math.pi / 4)):
            self.register_buffer(name, torch.tensor(start))

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        cosines = self.cosines(outputs)
        if self.training:
            self._follow(cosines.detach(), as_rows(targets, cosines))
        return self._loss(cosines, targets)

    @torch.no_grad()
    def _follow(self, cosines: Tensor, rows: Tensor) -> None:
        means = torch.stack([((self.scale * cosines).exp() * (1 - rows)).sum(), (cosines.acos() * rows).sum()])
        world_size = rank_and_world_size()[1]
        if world_size > 1:
            dist.all_reduce(means)
        means /= len(rows) * world_size
        # A batch that overflowed under a gradient scaler is skipped here too.
        means = means.where(means.isfinite().all(), torch.stack([self.wrong_mass, self.true_angle]))
        self.wrong_mass.lerp_(means[0], 1 - self.momentum)
        self.true_angle.lerp_(means[1].clamp(max=math.pi / 4), 1 - self.momentum)
        self.scale.copy_(self.wrong_mass.log() / self.true_angle.cos())


CRITERIA: dict[str, type[Criterion]] = {
    "cross_entropy": CrossEntropy,
    "binary": BinaryCrossEntropy,
    "arcface": ArcFace,
    "cosface": CosFace,
    "sphereface": SphereFace,
    "adacos": AdaCos,
}


def create_criterion(name: str, arguments: Mapping[str, Any]) -> Criterion:
    """Build a loss from its name and its ``criterion_args``."""
    cls = CRITERIA[name]
    arguments = checks.mapping("criterion_args", arguments, inspect.signature(cls).parameters)
    try:
        return cls(**arguments)
    except SettingError as error:
        raise SettingError(f"criterion_args.{error.key}", error.problem) from error
