"""CMA-ES with negative weights, maximising, after Hansen's tutorial (arXiv 1604.00772).

The covariance is decomposed only now and then, since it moves by about ``c_1 + c_mu`` in a generation.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.memory.cache.measures import RunningStats, value_metrics

_LEAST_EIGENVALUE = 1e-20
_TENSORS = ("mean", "sigma_path", "covariance_path", "axes", "axis_lengths")


@dataclass(frozen=True)
class Constants:
    """The tutorial's constants, under its names. ``chi`` is the expected length of a standard normal vector."""

    weights: Tensor
    mu: int
    mu_eff: float
    chi: float
    c_1: float
    c_mu: float
    c_sigma: float
    d_sigma: float
    c_c: float
    c_m: float = 1.0

    @staticmethod
    def of(n: int, individuals: int, elite_ratio: float = 0.5, rates: Mapping[str, float] | None = None) -> "Constants":
        """Return the constants for ``n`` parameters. ``rates`` override learning rates, and leave the weights alone."""
        mu = min(max(1, math.floor(individuals * elite_ratio)), individuals - 1)
        raw = math.log((individuals + 1) / 2) - np.log(np.arange(1, individuals + 1))
        mu_eff, mu_negative = (float(part.sum() ** 2 / np.square(part).sum()) for part in (raw[:mu], raw[mu:]))
        c_1 = 2 / ((n + 1.3) ** 2 + mu_eff)
        c_mu = min(1 - c_1 - 1e-8, 2 * (mu_eff - 2 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
        alpha = 1 + 2 * mu_negative / (mu_eff + 2)
        if c_mu > 0:  # it is 0 with a single elite individual
            alpha = min(alpha, 1 + c_1 / c_mu, (1 - c_1 - c_mu) / (n * c_mu))
        weights = np.where(raw >= 0, raw / raw[raw > 0].sum(), alpha * raw / -raw[raw < 0].sum())
        c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
        constants = Constants(
            weights=torch.tensor(weights, dtype=torch.float32),
            mu=mu,
            mu_eff=mu_eff,
            chi=math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)),
            c_1=c_1,
            c_mu=c_mu,
            c_sigma=c_sigma,
            d_sigma=1 + 2 * max(0, math.sqrt(max(mu_eff - 1, 0) / (n + 1)) - 1) + c_sigma,
            c_c=(4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n),
        )
        return replace(constants, **(rates or {}))  # type: ignore[arg-type]

    def decomposition_interval(self, n: int, wanted: int | None = None) -> int:
        """Return the generations between decompositions. With more, the negative weights could make C indefinite."""
        usual = max(1, math.floor(1 / max(10 * n * (self.c_1 + self.c_mu), 1e-9)))
        return min(usual, wanted or usual)


class CMA:
    """The search distribution N(mean, sigma² C), on the CPU in float32. The population's size is not part of it."""

    def __init__(self, mean: Tensor, sigma: float) -> None:
        self.mean, self.sigma = mean.float(), sigma
        self.covariance = torch.eye(len(mean), dtype=torch.float32)
        self.sigma_path, self.covariance_path = torch.zeros_like(self.mean), torch.zeros_like(self.mean)
        self.axes = torch.empty(0, dtype=torch.float32)  # empty while they are those of the identity
        self.axis_lengths = torch.ones_like(self.mean)
        self.generation = self.decomposed_at = 0

    def decompose(self) -> None:
        eigenvalues, axes = torch.linalg.eigh(self.covariance)
        self.axes, self.axis_lengths = axes.contiguous(), eigenvalues.clamp(min=_LEAST_EIGENVALUE).sqrt()
        self.decomposed_at = self.generation

    def ask(self, individuals: int, draws: np.random.Generator, decompose_every: int = 1) -> Tensor:
        """Sample the (individuals, n) steps y. An individual is ``mean + sigma * y``."""
        if self.generation - self.decomposed_at >= decompose_every:
            self.decompose()
        scaled = torch.from_numpy(draws.standard_normal((individuals, len(self.mean)), np.float32)) * self.axis_lengths
        return scaled @ self.axes.T if self.axes.numel() else scaled

    def tell(self, steps: Tensor, fitness: Tensor, constants: Constants) -> bool:
        """Move towards the fitter steps. Returns the tutorial's h, which is false while the step size must catch up."""
        c, n, weights = constants, len(self.mean), constants.weights
        steps = steps[fitness.argsort(descending=True, stable=True)]
        whitened = (steps @ self.axes if self.axes.numel() else steps) / self.axis_lengths
        step, whitened_step = weights[: c.mu] @ steps[: c.mu], weights[: c.mu] @ whitened[: c.mu]
        self.generation += 1
        self.mean = self.mean + c.c_m * self.sigma * step

        whitened_step = self.axes @ whitened_step if self.axes.numel() else whitened_step
        self.sigma_path = _faded(self.sigma_path, whitened_step, c.c_sigma, c.mu_eff)
        length = float(self.sigma_path.norm())
        h = length / math.sqrt(1 - (1 - c.c_sigma) ** (2 * self.generation)) < (1.4 + 2 / (n + 1)) * c.chi
        self.covariance_path = _faded(self.covariance_path, h * step, c.c_c, c.mu_eff)
        self.sigma *= math.exp(c.c_sigma / c.d_sigma * (length / c.chi - 1))

        fractions = weights.where(weights > 0, weights * n / whitened.square().sum(1).clamp(min=1e-30))
        directions = torch.cat([self.covariance_path[None], steps])
        factors = torch.cat([fractions.new_tensor([c.c_1]), c.c_mu * fractions])
        kept = 1 + c.c_1 * (1 - h) * c.c_c * (2 - c.c_c) - c.c_1 - c.c_mu * float(weights.sum())
        self.covariance.addmm_(directions.T * factors, directions, beta=kept)
        return h

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state, with only the covariance's lower triangle, which is all that the decomposition reads."""
        state = {name: getattr(self, name) for name in _TENSORS}
        state |= {name: torch.tensor(getattr(self, name)) for name in ("generation", "decomposed_at")}
        return state | {"sigma": torch.tensor(self.sigma, dtype=torch.float64), "covariance": packed(self.covariance)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name in _TENSORS:
            setattr(self, name, state[name].cpu().float().contiguous())
        self.sigma = float(state["sigma"])
        self.generation, self.decomposed_at = int(state["generation"]), int(state["decomposed_at"])
        self.covariance = torch.zeros(len(self.mean), len(self.mean), dtype=torch.float32)
        for row, values in enumerate(state["covariance"].cpu().split(list(range(1, len(self.mean) + 1)))):
            self.covariance[row, : row + 1] = values
        self.covariance += self.covariance.tril(-1).T


class Search(nn.Module):
    """All that an evolution has learned: the search distribution, the best individual and the feature statistics.

    Its tensors are in the state dict but are not buffers, which DDP would send at each step and ``half()`` would round.
    """

    def __init__(self, mean: Tensor, sigma: float) -> None:
        super().__init__()
        self.cma = CMA(mean, sigma)
        self.statistics: RunningStats | None = None
        self.best_member, self.best_fitness = self.cma.mean, -torch.inf
        self.best_statistics: RunningStats | None = None  # those with which it was scored
        self.has_chosen = False  # whether the best individual has won a round of candidates since the mean last moved

    def note_best(self, individuals: Tensor, fitness: Tensor, holders_fitness: float = -torch.inf) -> None:
        """Keep the fittest individual, unless the current best has at least that fitness on the same prompts."""
        winner = int(fitness.argmax())
        if fitness[winner] > holders_fitness:
            self.best_member, self.best_statistics = individuals[winner].clone(), self.statistics
        self.best_fitness = max(float(fitness[winner]), holders_fitness)

    def metrics(self) -> dict[str, float]:
        cma = self.cma
        metrics = {"generation": cma.generation, "sigma": cma.sigma, "best_fitness": self.best_fitness}
        return metrics | value_metrics("mean", cma.mean) | value_metrics("axis_length", cma.axis_lengths)

    def take(self, state: Mapping[str, Tensor]) -> None:
        """Load a state. Without a covariance, as in an exported file, the search restarts around the mean."""
        if "covariance" in state:
            self.cma.load_state_dict(state)
        else:
            self.cma = CMA(state["mean"], self.cma.sigma)
        self.statistics = RunningStats.unstacked(state["statistics"])
        self.best_statistics = RunningStats.unstacked(state["best_statistics"])
        self.best_member, self.best_fitness = state["best_member"].cpu().float(), float(state["best_fitness"])
        self.has_chosen = bool(state["has_chosen"])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        state = self.cma.state_dict() | {
            "statistics": _stacked(self.statistics),
            "best_member": self.best_member,
            "best_fitness": torch.tensor(self.best_fitness, dtype=torch.float64),
            "best_statistics": _stacked(self.best_statistics),
            "has_chosen": torch.tensor(self.has_chosen),
        }
        destination.update({prefix + name: value for name, value in state.items()})

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, _ = args
        try:
            self.take({key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)})
        except KeyError as error:
            missing_keys.append(prefix + error.args[0])


def _stacked(stats: RunningStats | None) -> Tensor:
    return torch.empty(0, dtype=torch.float64) if stats is None else torch.stack(list(stats))


def packed(matrix: Tensor) -> Tensor:
    """Return a matrix's lower triangle, row by row."""
    return torch.cat([values[: row + 1] for row, values in enumerate(matrix)])


def _faded(path: Tensor, step: Tensor, rate: float, mu_eff: float) -> Tensor:
    return (1 - rate) * path + math.sqrt(rate * (2 - rate) * mu_eff) * step
