"""What the Lorenz DataModules say about their data, and what a surrogate keeps and requires of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_tasks.core.config import DataSpec
from lightning_tasks.datamodules.lorenz.dynamics import Ensemble
from lightning_tasks.datamodules.lorenz.trajectories import Trajectories


class LorenzSpec(DataSpec):
    """What a surrogate was trained on."""

    sites: int | None = None
    """The number of values in a state."""
    mean: list[float] | None = None
    """What is subtracted from a state before the network sees it: one number, or one for each site."""
    std: list[float] | None = None
    """What the state is then divided by."""
    network_args: dict[str, Any] | None = None
    """All arguments of the network, with those that follow from the data, such as its grid."""
    system: dict[str, Any] | None = None
    """The arguments of the ``Ensemble``, if the data was generated."""
    layout: dict[str, Any] | None = None
    """A file's variables, units, grid and time step, as ``Layout.outline`` gives them. Other data must match these."""
    network_inputs: dict[str, Any] | None = None
    """The arguments of the network's ``Inputs``: its mask, area weights, static fields and forcings, if it has any."""
    model_error: dict[str, Any] | None = None
    """The arguments of its ``ModelError``, if it is stochastic."""


@dataclass(frozen=True)
class ServedTrajectories:
    """A description of what a DataModule serves in one stage.

    ``system`` is None for a file. ``statistics`` are the training part's mean and deviation, if they were required.
    """

    data: Trajectories
    system: Ensemble | None
    statistics: tuple[list[float], list[float]] | None
    rollout: int
    has_phases: bool
    are_observations: bool


@dataclass(frozen=True)
class LorenzRequirements:
    """What a surrogate requires of its data."""

    # The outline of its training data, which gives the time step to a file that holds a single state.
    outline: Mapping[str, Any]
    is_scaled: bool  # whether it has a scaling already, and so needs no statistics
    scales_by_default: bool  # whether it wants statistics where ``data.standardize`` is not given
    keeps_generated_units: bool  # whether generated data is an exception to that
    members: int | None = None  # of each forecast in ``predict``
