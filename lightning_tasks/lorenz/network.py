"""A one-step network, the scaling of its data, and the two together as a model of the system."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.lorenz.bilinear import Bilinear
from lightning_tasks.lorenz.general import General
from lightning_tasks.lorenz.unet import SITES_MULTIPLE, UNet

NETWORKS: dict[str, type[nn.Module]] = {"unet": UNet, "bilinear": Bilinear, "general": General}


def create_network(name: str, arguments: Mapping[str, Any] | None) -> nn.Module:
    cls = NETWORKS[checks.choice("name", name, NETWORKS)]
    known = checks.mapping("network_args", arguments or {}, inspect.signature(cls).parameters)
    try:
        return cls(**known)
    except SettingError as error:
        raise SettingError(f"network_args.{error.key}", error.problem) from error


def stepper(network: nn.Module) -> Callable[[Tensor], Tensor]:
    """What to call at each lead of one rollout. These networks prepare their weights once for all of them."""
    return network.stepper() if isinstance(network, UNet | Bilinear) else network


def set_training_modes(network: nn.Module, batch_statistics: bool, dropout: bool) -> None:
    """Switch the batch norms and the dropout layers apart from each other."""
    network.train()
    for module in network.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.train(batch_statistics)
        elif isinstance(module, nn.modules.dropout._DropoutNd):
            module.train(dropout)


class Scaling(nn.Module):
    """From the data's units to the network's, by one mean and deviation or by one for each site."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float] | None = None, std: Sequence[float] | None = None) -> None:
        super().__init__()
        self.is_on = mean is not None or std is not None
        means = [checks.number("mean", value) for value in mean or [0.0]]
        deviations = [checks.number("std", value, above=0) for value in std or [1.0]]
        if len({1, len(means), len(deviations)}) > 2:
            raise SettingError("std", f"has {len(deviations)} values, and mean {len(means)}. Give one, or one a site.")
        # Rounded alike whatever the precision, so that a network meets the numbers that it was trained with.
        self.register_buffer("mean", torch.tensor(means, dtype=torch.float32), persistent=False)
        self.register_buffer("std", torch.tensor(deviations, dtype=torch.float32), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        return (states - self.mean) / self.std if self.is_on else states

    def undo(self, states: Tensor) -> Tensor:
        return states * self.std + self.mean if self.is_on else states


class Surrogate(nn.Module):
    """(batch, sites) to the next state, in the data's units."""

    def __init__(self, network: nn.Module, scaling: Scaling | None = None) -> None:
        super().__init__()
        self.network, self.scaling = network, scaling or Scaling()

    def forward(self, states: Tensor) -> Tensor:
        return self.scaling.undo(self.network(self.scaling(states)))

    def rollout(self, states: Tensor, leads: int) -> Tensor:
        """(batch, sites) to the (batch, leads, sites) states that follow."""
        step, states, following = stepper(self.network), self.scaling(states), []
        for _ in range(leads):
            following.append(states := step(states))
        return self.scaling.undo(torch.stack(following, dim=1))

    def check_sites(self, sites: int, origin: str) -> None:
        """``origin`` is the file or key that sets their number."""
        if isinstance(self.network, UNet) and sites % SITES_MULTIPLE:
            raise InputError(
                f"{origin}: the U-Net halves the ring three times, which {sites} sites do not allow. "
                f"Give a multiple of {SITES_MULTIPLE}, or use lorenz-general.yaml."
            )
        if (scaled := max(len(self.scaling.mean), len(self.scaling.std))) not in (1, sites):
            raise InputError(f"{origin}: has {sites} sites, and the model has a scaling for {scaled}. Give as many.")
        if isinstance(self.network, General) and (grid := self.network.grid) is not None and grid.sites != sites:
            raise InputError(f"{origin}: has {sites} sites, and the model is for {grid.describe()}. Give the same.")
        if not isinstance(self.network, UNet | Bilinear | General) and (
            problem := _why_it_cannot_step(self.network, sites)
        ):
            raise InputError(
                f"{origin}: {type(self.network).__name__} cannot take {sites} sites ({problem}). "
                f"Give a module from (N, {sites}) to (N, {sites})."
            )


def _why_it_cannot_step(network: nn.Module, sites: int) -> str | None:
    """Tried in evaluation mode and on a generator of its own, so that it leaves no trace."""
    modes, like = {part: part.training for part in network.modules()}, next(network.parameters(), torch.zeros(0))
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            output = network.eval()(like.new_zeros(2, sites))
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        return " ".join(str(error).split())[:200]
    finally:
        for part, mode in modes.items():
            part.training = mode
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    return None if found == (2, sites) else f"it turns {(2, sites)} into {found}"
