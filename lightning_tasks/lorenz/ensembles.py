"""Ensemble forecasts of a surrogate that has a ``ModelError``, and their score in training."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lightning_tasks.core.errors import InputError
from lightning_tasks.lorenz.inputs import Drivers
from lightning_tasks.lorenz.model_error import ModelError
from lightning_tasks.lorenz.network import Surrogate, stepper
from lightning_tasks.runtime.random_state import generator

TRAINING_MEMBERS = 2  # the fewest for which the fair CRPS is defined, and it has no bias with them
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
    shape, streams = (states.shape[1], *trained_error(model).shape), [generator(_PREDICTING, *key) for key in keys]
    draws = (
        torch.from_numpy(np.concatenate([stream.standard_normal(shape, np.float32) for stream in streams])).to(states)
        for _ in range(leads)
    )
    for following in _perturbed(model, model.scaling(states), draws):
        yield model.inputs.masked(model.scaling.undo(following), model.missing)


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
    return model.inputs.masked(torch.stack(found, dim=1) * model.scaling.std)


def _perturbed(model: Surrogate, states: Tensor, draws: Iterable[Tensor]) -> Iterator[Tensor]:
    """Yield the scaled (N, members, sites) states after each (N x members, *shape) draw."""
    assert model.error is not None
    shape, inputs, patterns = states.shape, model.inputs, None
    drivers = Drivers(*(each if each is None else each.repeat_interleave(shape[1], dim=0) for each in model.drivers))
    step, states = stepper(model.network, inputs, drivers), inputs.masked(states.flatten(0, 1))
    for lead, drawn in enumerate(draws):
        patterns = model.error.remembered(patterns, drawn)
        states = inputs.masked(step(states) + model.error(patterns, states, inputs.given_at(drivers, lead, states)))
        yield states.view(shape)
