"""A one-step network, its error on rollouts, the scaling of its data, and the two together as a model."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.lorenz.dynamics import Ensemble
from lightning_tasks.datamodules.lorenz.trajectories import Trajectories
from lightning_tasks.lorenz.bilinear import Bilinear
from lightning_tasks.lorenz.general import General
from lightning_tasks.lorenz.inputs import UNDRIVEN, Drivers, Inputs
from lightning_tasks.lorenz.matching import general_arguments, inputs_of, why_it_cannot_step
from lightning_tasks.lorenz.model_error import ModelError
from lightning_tasks.lorenz.unet import SITES_MULTIPLE, UNet

NETWORKS: dict[str, type[nn.Module]] = {"unet": UNet, "bilinear": Bilinear, "general": General, "multiscale": General}
FOR_ANY_GRID = ("multiscale", "general")
_HEADROOM = 1.5  # of the general network, beyond the training data
_SPECTRAL_REACH = 8  # a fourth derivative carries a change this far within one snapshot
_MODES, _LEAST_WIDTH, _WIDTH_PER_VARIABLE = 64, 16, 4
_LEAST_SIZE = 1e-3
SAMPLED_STEPS = 50  # that show how much a state changes, and how much a network errs


def create_network(name: str, arguments: Mapping[str, Any] | None) -> nn.Module:
    """Build one of the built-in networks from its name and its ``network_args``."""
    cls = NETWORKS[name]
    known = checks.mapping("network_args", arguments or {}, inspect.signature(cls).parameters)
    try:
        return cls(**known)
    except SettingError as error:
        raise SettingError(f"network_args.{error.key}", error.problem) from error


def arguments_for(
    name: str, data: Trajectories, scaling: "Scaling", offer: Mapping[str, Any], system: Ensemble | None
) -> dict[str, Any]:
    """Return the general or multiscale network's arguments that follow from its data and the inputs on offer."""
    arguments: dict[str, Any] = {"bound": float(f"{_HEADROOM * scaling.largest_in(data.climate()):.2g}") or None}
    if name == "multiscale":
        grid = data.layout.grid
        arguments |= grid.arguments() | {"width": max(_LEAST_WIDTH, _WIDTH_PER_VARIABLE * grid.variables)}
        # Two Runge-Kutta steps follow a flow that moves by a short wave's length from one snapshot to the next.
        arguments |= {"substeps": 2, "reach": 3 - len(grid.shape), "modes": _MODES if grid.points > 1 else 0}
        changes = np.diff(data.spread_windows(SAMPLED_STEPS, 1).states, axis=1)[:, 0]
        arguments["changes"] = variable_sizes(changes, grid.variables, scaling)
    elif system is not None and system.system == "kuramoto_sivashinsky":
        arguments["reach"] = _SPECTRAL_REACH
    return arguments | general_arguments(offer)


def variable_sizes(differences: np.ndarray, variables: int, scaling: "Scaling") -> list[float]:
    """Return each variable's scaled root mean square in (N, sites) differences, which are NaN at masked sites."""
    scaled = (differences / scaling.std.cpu().numpy()).reshape(len(differences), variables, -1)
    squares = np.square(np.ma.masked_invalid(scaled)).mean(axis=(0, 2)).filled(0)
    return [float(f"{max(math.sqrt(each), _LEAST_SIZE):.3g}") for each in squares]


def stepper(
    network: nn.Module, inputs: Inputs | None = None, drivers: Drivers = UNDRIVEN
) -> Callable[[Tensor], Tensor]:
    """Return the function to call at each lead of one rollout of scaled states.

    Two of our networks prepare their weights only once for all leads.
    """
    step, leads = network.stepper() if isinstance(network, UNet | Bilinear) else network, itertools.count()
    if inputs is None or inputs.is_plain:
        return step
    return lambda states: inputs(states, step, inputs.given_at(drivers, next(leads), states))


def set_training_modes(network: nn.Module, batch_statistics: bool, dropout: bool) -> None:
    """Put a network in training mode, with its batch norms and its dropout switched separately."""
    network.train()
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train(batch_statistics)
        elif isinstance(module, nn.modules.dropout._DropoutNd):
            module.train(dropout)


class Scaling(nn.Module):
    """Converts the data's units to the network's, by one mean and deviation or by one for each site."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        super().__init__()
        self.is_on = mean is not None or std is not None
        # Rounded alike whatever the precision, so that a network meets the numbers that it was trained with.
        self.register_buffer("mean", torch.tensor(mean or [0.0], dtype=torch.float32), persistent=False)
        self.register_buffer("std", torch.tensor(std or [1.0], dtype=torch.float32), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        return (states - self.mean) / self.std if self.is_on else states

    def largest_in(self, states: np.ndarray) -> float:
        """Return the largest absolute value of (N, sites) states, once they are scaled."""
        extremes = torch.tensor(np.stack([states.min(axis=0), states.max(axis=0)]), dtype=torch.float32, device="cpu")
        return ((extremes - self.mean.cpu()) / self.std.cpu()).abs().nan_to_num(0, math.inf).max().item()

    def undo(self, states: Tensor) -> Tensor:
        return states * self.std + self.mean if self.is_on else states


class Surrogate(nn.Module):
    """Advances (batch, sites) states in the data's units, under the ``drivers`` of the time at which they stand.

    A site that never has a value gets ``missing``, whatever it had. Only ensembles use the ``error``.
    """

    def __init__(
        self,
        network: nn.Module,
        scaling: Scaling | None = None,
        inputs: Inputs | None = None,
        drivers: Drivers = UNDRIVEN,
        missing: float = math.nan,
        error: ModelError | None = None,
    ) -> None:
        super().__init__()
        self.network, self.scaling, self.inputs = network, scaling or Scaling(), inputs or inputs_of(network, None)
        self.drivers, self.missing, self.error = drivers, missing, error

    def forward(self, states: Tensor, phases: Tensor | None = None, forcings: Tensor | None = None) -> Tensor:
        drivers = self.drivers if phases is None and forcings is None else Drivers(phases, forcings)
        scaled = self.scaling(states)
        following = self.inputs(scaled, self.network, self.inputs.given_at(drivers, 0, scaled))
        return self.inputs.masked(self.scaling.undo(following), self.missing)

    @property
    def is_driven(self) -> bool:
        return self.inputs.is_driven

    @property
    def is_stochastic(self) -> bool:
        """Whether it has learnt the noise for ensembles."""
        return self.error is not None and bool(self.error.is_trained)

    def at(self, drivers: Drivers) -> "Surrogate":
        """Return the surrogate for states that have these drivers."""
        if not self.is_driven:
            return self
        return Surrogate(self.network, self.scaling, self.inputs, drivers, self.missing, self.error)

    def in_float64(self) -> "Surrogate":
        """Switch to float64. A network with complex weights, as a Fourier operator has, keeps its own precision."""
        if any(weight.dtype == torch.complex64 for weight in self.network.parameters()):
            self.network = _InFloat32(self.network)
            for part in filter(None, (self.scaling, self.inputs, self.error)):
                part.double()
            return self
        return self.double()

    def later(self, snapshots: int) -> "Surrogate":
        return self.at(self.inputs.later(self.drivers, snapshots))

    def rollout(self, states: Tensor, leads: int) -> Tensor:
        """Return the (batch, leads, sites) states that follow (batch, sites) states."""
        step, states, following = stepper(self.network, self.inputs, self.drivers), self.scaling(states), []
        for _ in range(leads):
            following.append(states := step(states))
        return self.inputs.masked(self.scaling.undo(torch.stack(following, dim=1)), self.missing)

    def fraction_cut_off(self, data: Trajectories) -> float:
        """Return the fraction of a sample of states that has a value beyond the general network's bound."""
        bound = self.network.bound if isinstance(self.network, General) else None
        if bound is None or len(self.scaling.mean) not in (1, data.sites):
            return 0.0
        return float(np.mean([self.scaling.largest_in(state) > bound for state in data.spread_windows(50, 0).states]))

    def check_sites(self, sites: int, origin: str) -> None:
        """Raise if the network cannot take this many sites. ``origin`` is the file or key that sets their number."""
        if isinstance(self.network, UNet) and sites % SITES_MULTIPLE:
            raise InputError(
                f"{origin}: the U-Net halves the ring three times, which {sites} sites do not allow. "
                f"Give a multiple of {SITES_MULTIPLE}, or use lorenz-general.yaml."
            )
        if (scaled := max(len(self.scaling.mean), len(self.scaling.std))) not in (1, sites):
            raise InputError(f"{origin}: has {sites} sites, and the model has a scaling for {scaled}. Give as many.")
        if isinstance(self.network, General) and (grid := self.network.grid) is not None and grid.sites != sites:
            raise InputError(f"{origin}: has {sites} sites, and the model is for {grid.describe()}. Give the same.")
        is_bound_to_grid = self.inputs.weights is not None or self.inputs.static is not None
        if is_bound_to_grid and (grid := self.inputs.grid) is not None and grid.sites != sites:
            raise InputError(f"{origin}: has {sites} sites, and the model is for {grid.describe()}. Give the same.")
        if not isinstance(self.network, UNet | Bilinear | General) and (
            problem := why_it_cannot_step(self.network, self.inputs, sites)
        ):
            raise InputError(
                f"{origin}: {type(self.network).__name__} cannot take {sites} sites ({problem}). "
                f"Give a module from (N, {sites}) to (N, {sites})."
            )


class _InFloat32(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, states: Tensor) -> Tensor:
        return self.network(states.float()).to(states)


class WithoutPhases(nn.Module):
    """A surrogate whose second argument is its forcings, since an export's inputs go by their order."""

    def __init__(self, surrogate: Surrogate) -> None:
        super().__init__()
        self.surrogate = surrogate

    def forward(self, states: Tensor, forcings: Tensor) -> Tensor:
        return self.surrogate(states, None, forcings)


def lead_errors(
    network: nn.Module,
    windows: Tensor,
    clamp: Tensor | float | None = None,
    inputs: Inputs | None = None,
    drivers: Drivers = UNDRIVEN,
    noise: Tensor | None = None,
    weights: Tensor | None = None,
    average: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Return the mean squared error at each lead of (batch, 1 + leads, sites) windows.

    ``noise`` and ``weights`` broadcast to (batch, sites) for each lead, and ``one_lead`` says what they do. Where
    the windows are one rank's share of a batch, ``average`` turns their error into the whole batch's.
    """
    step, states, errors, leads = stepper(network, inputs, drivers), windows[:, 0], [], windows.shape[1] - 1
    for lead, truth in enumerate(windows[:, 1:].unbind(dim=1)):
        for_next = (clamp, None if noise is None else noise[lead]) if lead + 1 < leads else (None, None)
        of_lead = None if weights is None else weights[lead]
        if average is None or lead + 1 == leads:
            error, states = one_lead(step, states, truth, *for_next, of_lead)
        else:
            error, states = one_lead(step, states, truth, None, None, of_lead)
            states = _next_start(states, truth, states - truth, average(error), *for_next)
        errors.append(error)
    return torch.stack(errors)


def uniform_lead_errors(
    call: Callable[..., tuple[Tensor, Tensor]],
    network: nn.Module,
    windows: Tensor,
    clamp: Tensor,
    inputs: Inputs,
    drivers: Drivers,
    noise: Tensor | None,
    weights: Tensor | None,
    average: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Return ``lead_errors`` by uniform calls of ``one_lead``, so that one graph serves any rollout."""
    first, *truths = windows.transpose(0, 1).contiguous()
    states, errors = first.requires_grad_(), []
    noise = windows.new_zeros(len(truths), *first.shape) if noise is None else noise
    for lead, truth in enumerate(truths):
        step, more = (network, []) if inputs.is_plain else (inputs, [network, inputs.given_at(drivers, lead, states)])
        of_lead = None if weights is None else weights[lead]
        if average is None:
            error, states = call(one_lead, step, states, truth, clamp, noise[lead], of_lead, *more)
        else:  # which stays outside the graph
            error, states = call(one_lead, step, states, truth, None, None, of_lead, *more)
            if lead + 1 < len(truths):
                states = _next_start(states, truth, states - truth, average(error), clamp, noise[lead])
        errors.append(error)
    return torch.stack(errors)


def one_lead(
    step: Callable[..., Tensor],
    states: Tensor,
    truth: Tensor,
    clamp: Tensor | float | None,
    noise: Tensor | None,
    weights: Tensor | None,
    *more: Any,
) -> tuple[Tensor, Tensor]:
    """Advance the states, and return their mean squared error, weighted if asked, and the next lead's start.

    Where the whole batch's error ``e`` reaches ``clamp``, the next lead starts from ``truth + error * clamp / e``. That
    factor is a constant to autograd, and is chosen on the device. The start also gets ``noise * sqrt(e)``.
    """
    states = step(states, *more)
    if states.shape != truth.shape:
        raise InputError(
            f"model.network: turns states of shape {tuple(truth.shape)} into {tuple(states.shape)}. "
            "Give a module that keeps the shape."
        )
    difference = states - truth
    error = (difference.square() if weights is None else difference.square() * weights).mean()
    return error, _next_start(states, truth, difference, error.detach(), clamp, noise)


def _next_start(
    states: Tensor, truth: Tensor, difference: Tensor, error: Tensor, clamp: Tensor | float | None, noise: Tensor | None
) -> Tensor:
    if clamp is not None:
        states = torch.where(error >= clamp, torch.addcmul(truth, difference, (clamp / error).clamp(max=1)), states)
    return states if noise is None else torch.addcmul(states, noise, error.sqrt()).contiguous()
