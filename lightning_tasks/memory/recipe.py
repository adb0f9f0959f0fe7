"""The checks on ``MemoryTask``'s settings, and the defaults that depend on one another."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.memory.cma import RATES
from lightning_tasks.memory.design import OPERATION, Design
from lightning_tasks.memory.evolved.network import Layout
from lightning_tasks.memory.language_model import DEMO, DTYPES

# Left out, these are what the file of init_from says.
INHERITED = ("language_model", "rope_theta", "max_positions", *OPERATION)
AUXILIARY = ("sparsity", "l2")  # losses
MAX_PARAMETERS = 40_000  # whose covariance takes 6.4 GB
_DEMO_INTERVAL = 32
_CHOICES = {
    "dtype": DTYPES,
    "evaluate": ("mean", "best"),
    "measure": ("metric", "likelihood"),
    "statistics_from": ("solution", "population", "both", "none"),
    "statistics_merge": ("mean", "best"),
    "adapt_optimizer": ("adam", "sgd"),
}


@dataclass(frozen=True)
class Recipe:
    """How members are drawn and scored. ``MemoryTask`` says what each setting means."""

    population: int
    population_slices: int
    elite_ratio: float
    cma_rates: Mapping[str, float] | None
    decompose_every: int | None
    clip: tuple[float, float] | None
    normalize: bool
    evaluate: str
    statistics_from: str
    statistics_freeze_after: int | None
    statistics_every: int
    statistics_merge: str
    sparsity_per_head: bool
    adapt_logarithm: bool
    candidate_temperature: float
    cache_details: bool
    cache_details_per_task: bool
    weights: Mapping[str, float]  # of the auxiliary losses in use, as they were given
    targets: Mapping[str, float]  # of those whose weight is steered

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        weights, targets = (
            {name: value for name in AUXILIARY if (value := settings[f"{name}_{key}"])} for key in ("weight", "target")
        )
        values = {**settings, "weights": weights, "targets": targets}
        return cls(**{field.name: values[field.name] for field in fields(cls)})


def resolved(given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings, checked, with no default left open."""
    inherited = checks.mapping("inherited", given["inherited"] or {}, INHERITED)
    if given["selection"] is not None:  # a rule of the user's own comes with its own limit, or none
        inherited.pop("cache_size", None)
    if given["language_model"] not in (None, inherited.get("language_model")):
        inherited = {key: value for key, value in inherited.items() if key not in ("rope_theta", "max_positions")}
    settings = dict(given) | {key: value for key, value in inherited.items() if given[key] is None}
    settings["language_model"] = DEMO if settings["language_model"] is None else str(settings["language_model"])
    if settings["interval"] is None:
        settings["interval"] = _DEMO_INTERVAL if settings["language_model"] == DEMO else Design.interval
    settings |= {key: getattr(Design, key) for key in OPERATION if settings[key] is None}
    _check(settings)
    return settings


def first_mean(layout: Layout, settings: Mapping[str, Any]) -> Tensor:
    if layout.size > MAX_PARAMETERS:
        raise SettingError(
            "scorer" if layout.design.sharing == "shared" else "sharing",
            f"the memory would have {layout.size:,} parameters, and CMA-ES is limited to {MAX_PARAMETERS:,}. "
            "Share the scorer, or make it smaller.",
        )
    bounds = settings["init_range"]
    return layout.initial() if bounds is None else torch.empty(layout.size).uniform_(*bounds)


def _check(settings: dict[str, Any]) -> None:
    for key, choices in _CHOICES.items():
        checks.choice(key, settings[key], choices)
    for key in ("population_slices", "chunk_size", "batch_tokens", "statistics_every", "adapt_every"):
        settings[key] = checks.count(key, settings[key])
    for key in ("max_positions", "decompose_every", "candidates", "statistics_freeze_after"):
        settings[key] = checks.optional_count(key, settings[key])
    for key in ("sigma", "candidate_temperature", "adapt_lr"):
        checks.number(key, settings[key], above=0)
    for key in ("normalize", "sparsity_per_head", "adapt_logarithm", "cache_details", "cache_details_per_task"):
        checks.flag(key, settings[key])
    for key in ("clip", "init_range"):
        settings[key] = None if settings[key] is None else checks.interval(key, settings[key])
    settings["population"] = checks.count("population", settings["population"], at_least=2, at_most=100_000)
    checks.number("elite_ratio", settings["elite_ratio"], above=0, at_most=0.5)
    checks.optional_positive("rope_theta", settings["rope_theta"])
    if settings["patience"] is not None:
        checks.count("patience", settings["patience"], at_least=0)
    for name, rate in checks.mapping("cma_rates", settings["cma_rates"] or {}, RATES).items():
        bounds = {"above": 0} if name in ("c_sigma", "d_sigma") else {"at_least": 0}
        checks.number(f"cma_rates.{name}", rate, **bounds, at_most=None if name in ("c_m", "d_sigma") else 1)
    for name in AUXILIARY:
        weight = checks.number(f"{name}_weight", settings[f"{name}_weight"], at_least=0)
        if checks.optional_positive(f"{name}_target", settings[f"{name}_target"]) and not weight:
            raise SettingError(f"{name}_target", f"steers a weight that is 0. Give {name}_weight to start from.")
