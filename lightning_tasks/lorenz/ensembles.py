"""Ensemble forecasts of a surrogate that has a ``ModelError``, and their score in training."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.lorenz.trajectories import Trajectories
from lightning_tasks.lorenz.inputs import HARMONICS, Drivers
from lightning_tasks.lorenz.model_error import ModelError, crps_of
from lightning_tasks.lorenz.network import Surrogate, stepper, variable_sizes
from lightning_tasks.runtime.random_state import generator

TRAINING_MEMBERS = 2  # the fewest for which the fair CRPS is defined, and it has no bias with them
_MOST_INFLATION = 10
_PREDICTING = 8  # tells these draws from the others of a run


def trained_error(model: Surrogate) -> ModelError:
    if not model.is_stochastic or model.error is None:
        raise InputError(
            "This surrogate has learnt no noise, and so gives no ensemble. Train it to the end of lorenz-general.yaml, "
            "or give its run as model.init_from with --stages spread."
        )
    return model.error


def members_by_lead(model: Surrogate, states: Tensor, leads: int, keys: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    """Yield each lead's (N, members, sites) states, from first states of that shape.

    An ensemble's noise follows from its key alone, and so not from the batch that it is in or from the device.
    """
    draws = _draws(trained_error(model), states, leads, keys)
    for following in _perturbed(model, model.scaling(states), draws, is_forecast=True):
        yield model.inputs.masked(model.scaling.undo(following), model.missing)


def validation_sums(model: Surrogate, windows: Tensor) -> Tensor:
    """Return the (3, leads) fair CRPS of scaled windows, their members' variance, and the squared error of the mean.

    They are sums over the windows, without the inflation, and hold for an ensemble of any size. A window's noise
    follows from its first values, and so is the same in any batch.
    """
    assert model.error is not None
    keys = windows[:, 0].float().nan_to_num().view(torch.int32).long().sum(dim=1, keepdim=True).abs().tolist()
    starts, weights = windows[:, :1].expand(-1, 2, -1), 1 if model.inputs.weights is None else model.inputs.weights
    leads = _perturbed(model, starts, _draws(model.error, starts, windows.shape[1] - 1, keys))
    first, second = misses = (torch.stack(list(leads), dim=2) - windows[:, None, 1:]).transpose(0, 1)
    scores = crps_of(misses, misses.new_zeros(())), (first - second).square() / 2, first * second
    return torch.stack([(each * weights).mean(dim=2).sum(dim=0) for each in scores])


def inflation_for(variances: Sequence[float], errors: Sequence[float]) -> float:
    """Return the factor that brings the spread closest to the error, over all leads."""
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.ma.masked_invalid(np.log(np.divide(errors, variances)) / 2)
    return float(np.clip(np.exp(np.ma.filled(logs.mean(), 0)), 1 / _MOST_INFLATION, _MOST_INFLATION))


def error_arguments(data: Trajectories, model: Surrogate) -> dict[str, Any]:
    """Return the arguments of a surrogate's ``ModelError``. Its climatology has the harmonics that the network gets."""
    states, phases, _ = data.sample()
    harmonics = np.arange(1, 1 + HARMONICS * (phases is not None and model.inputs.period is not None))
    angles = math.tau * (np.zeros(len(states)) if phases is None else phases)[:, None] * harmonics
    cycles = np.column_stack([np.ones(len(states)), np.cos(angles), np.sin(angles)]).astype(states.dtype)
    anomalies = states[:, 0] - cycles @ (np.linalg.pinv(cycles) @ states[:, 0])
    sizes = variable_sizes(anomalies, data.layout.grid.variables, model.scaling)
    return {
        "grid": data.layout.grid.arguments(),
        "given": sum(model.inputs.given_channels.values()),
        "anomalies": sizes,
    }


def lead_scores(model: Surrogate, windows: Tensor, draws: Tensor) -> Tensor:
    """Return ``ModelError.crps`` for each lead of scaled windows, given (leads, N, members x values) draws."""
    assert model.error is not None
    starts, draws = windows[:, :1].expand(-1, TRAINING_MEMBERS, -1), draws.view(len(draws), -1, *model.error.shape)
    pairs = zip(_perturbed(model, starts, draws), windows[:, 1:].unbind(dim=1), strict=True)
    return torch.stack(
        [model.error.crps(found.transpose(0, 1) - truth, model.inputs.weights) for found, truth in pairs]
    )


def step_errors(model: Surrogate, states: Tensor, steps: int, stream: np.random.Generator) -> Tensor:
    """Draw the (members, steps, sites) errors of the next steps in the data's units, as large as at these states."""
    error, scaled, patterns, found = trained_error(model), model.inputs.masked(model.scaling(states)), None, []
    for step in range(steps):
        drawn = torch.tensor(stream.standard_normal((len(states), *error.shape))).to(states)
        patterns = error.remembered(patterns, drawn)
        found.append(error(patterns, scaled, model.inputs.given_at(model.drivers, step, scaled)))
    return model.inputs.masked(torch.stack(found, dim=1) * (error.inflation * model.scaling.std))


def _draws(error: ModelError, states: Tensor, leads: int, keys: Iterable[Sequence[int]]) -> Iterator[Tensor]:
    shape, streams = (states.shape[1], *error.shape), [generator(_PREDICTING, *key) for key in keys]
    for _ in range(leads):
        yield torch.from_numpy(np.concatenate([each.standard_normal(shape, np.float32) for each in streams])).to(states)


def _perturbed(
    model: Surrogate, states: Tensor, draws: Iterable[Tensor], is_forecast: bool = False
) -> Iterator[Tensor]:
    """Yield the scaled (N, members, sites) states after each (N x members, *shape) draw."""
    assert model.error is not None
    shape, inputs, patterns = states.shape, model.inputs, None
    drivers = Drivers(*(each if each is None else each.repeat_interleave(shape[1], dim=0) for each in model.drivers))
    step, states = stepper(model.network, inputs, drivers), inputs.masked(states.flatten(0, 1))
    for lead, drawn in enumerate(draws):
        patterns = model.error.remembered(patterns, drawn)
        errors = model.error(patterns, states, inputs.given_at(drivers, lead, states))
        if is_forecast:
            errors = (errors.view(shape) * model.error.factors(states.view(shape), inputs.weights)).flatten(0, 1)
        states = inputs.masked(step(states) + errors)
        yield states.view(shape)
