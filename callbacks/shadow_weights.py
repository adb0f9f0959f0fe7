"""A second copy of a module's tensors, as slow weights and averages need, and swapping it in for an evaluation."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn.parameter import is_lazy

from lightning_tasks.core.errors import InputError
from lightning_tasks.runtime.pruning import apply_masks
from lightning_tasks.runtime.ranks import rank_and_world_size
from lightning_tasks.storage.pruned_names import MASK, ORIGINAL, named_like, pruned_names


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's parameters and saved buffers, under every name that its state dict gives them.

    That may also hold a metric's counts and a layer's extra state, which are no weights.
    """
    identities = {id(tensor) for tensor in (*module.parameters(), *module.buffers()) if not is_lazy(tensor)}
    return {name: value for name, value in module.state_dict(keep_vars=True).items() if id(value) in identities}


def checksum(module: nn.Module) -> int:
    """Return a value that changes when the module's tensors do, but not when they move to another device."""
    total = 0
    for tensor in named_tensors(module).values():
        total = zlib.crc32(tensor.detach().to_dense().cpu().float().contiguous().numpy().data, total)
    return total


@torch.no_grad()
def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


class ShadowWeights:
    """Copies of the trainable parameters, and of the buffers if asked, by name.

    Floats are kept in at least float32: in half precision a small step towards the live weights rounds to nothing.
    Frozen parameters need no copy; one that is thawed, or a lazy one, gets its copy when the next epoch begins.

    Args:
        with_buffers: Copy the buffers too.
        within: Keep to the submodules at these paths.
    """

    def __init__(self, with_buffers: bool, within: Sequence[str] | None = None) -> None:
        self.with_buffers = with_buffers
        self.tensors: dict[str, Tensor] = {}
        self._prefixes = ("",) if within is None else tuple(f"{path}." for path in within)
        self._parameters: list[str] = []
        self._buffers: list[str] = []
        self._masks: set[str] = set()
        self._module: nn.Module | None = None
        self._live: dict[str, Tensor] = {}

    def bind(self, module: nn.Module, add_missing: bool) -> None:
        """Tie the copies to the module, on its device; with ``add_missing`` copy the tensors that have none yet."""
        self._module, self._live = module, named_tensors(module)
        self._masks = {name + MASK for name in pruned_names(self._live)}
        # In place, as a checkpoint that is being written holds this dict.
        fitted = self.fitted_to(self._live)
        self.tensors.clear()
        for name, live in self._live.items():
            is_wanted = live.requires_grad or (self.with_buffers and not isinstance(live, nn.Parameter))
            # The masks are needed once the pruning has been made permanent.
            is_needed = name in self._masks and name.removesuffix(MASK) + ORIGINAL in self.tensors
            if not name.startswith(self._prefixes):
                continue
            if name in fitted and not is_needed:
                self.tensors[name] = fitted[name].to(live.device)
            elif is_needed or (add_missing and is_wanted and name not in self._masks):
                self.tensors[name] = _copy_of(live)
        self._parameters = [name for name in self.tensors if isinstance(self._live[name], nn.Parameter)]
        self._buffers = [name for name in self.tensors if not isinstance(self._live[name], nn.Parameter)]

    def follow_pruning(self) -> None:
        """Take the module's present masks."""
        if self._module is not None and pruned_names(named_tensors(self._module)):
            self.bind(self._module, add_missing=False)

    def fitted_to(self, live: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the copies under a state dict's names, which pruning changes."""
        fitted = named_like(self.tensors, live)
        for name, tensor in fitted.items():
            if name not in live or (live[name].shape != tensor.shape and isinstance(live[name], nn.Parameter)):
                raise InputError(f"The saved copy of {name} does not fit this module. Use the module that was trained.")
        masks = {name + MASK for name in pruned_names(live)}
        return {name: live[name] if name in masks else tensor for name, tensor in fitted.items()}

    def take_frozen(self) -> None:
        """Set the copies of parameters that have been frozen to their live values."""
        frozen = [name for name in self._parameters if not self._live[name].requires_grad]
        copy_all([self.tensors[name] for name in frozen], [self._live[name] for name in frozen])

    @torch.no_grad()
    def move_towards_live(self, fraction: float, average_buffers: bool = False) -> None:
        """``copy += fraction * (live - copy)``. Buffers are copied instead, unless they are floats to be averaged."""
        for name in self._buffers if self._module is not None else ():
            # A module may replace a buffer rather than update it, and give it another size, as observers do.
            self._live[name] = cast(nn.Module, self._module).get_buffer(name)
            if self._live[name].shape != self.tensors[name].shape:
                self.tensors[name] = _copy_of(self._live[name])
        averaged_buffers = [name for name in self._buffers if average_buffers and self._live[name].is_floating_point()]
        moved = [] if fraction == 1 else self._parameters + averaged_buffers
        copied = list(self.tensors.keys() - set(moved))
        if moved:
            live = [self._live[name].to(self.tensors[name].dtype) for name in moved]
            torch._foreach_lerp_([self.tensors[name] for name in moved], live, fraction)
            _mend_infinities([self.tensors[name] for name in averaged_buffers], live[len(self._parameters) :])
        copy_all([self.tensors[name] for name in copied], [self._live[name] for name in copied])

    def copy_to_live(self) -> None:
        """Overwrite the module's parameters with the copies."""
        copy_all([self._live[name] for name in self._parameters], [self.tensors[name] for name in self._parameters])


def _copy_of(live: Tensor) -> Tensor:
    dtype = torch.promote_types(live.dtype, torch.float32) if live.is_floating_point() else live.dtype
    return live.detach().to(dtype, copy=True)


def _mend_infinities(averages: list[Tensor], live: list[Tensor]) -> None:
    """Take the live value wherever an infinity is averaged, without making the host wait for the device."""
    if dense := [(average, new) for average, new in zip(averages, live, strict=True) if not average.is_sparse]:
        averages, live = (list(part) for part in zip(*dense, strict=True))
        flat = _flatten_dense_tensors(averages)
        mended = torch.where(flat.isfinite(), flat, _flatten_dense_tensors(live))
        copy_all(averages, list(_unflatten_dense_tensors(mended, averages)))


class WeightSwap:
    """Swaps other weights into a module when it is made. Under DDP, all ranks must make it together."""

    def __init__(self, module: nn.Module, substitute: ShadowWeights) -> None:
        live = named_tensors(module)
        self._module = module
        self._pruned = pruned_names(live)
        # A buffer that has changed its size since the last update has no substitute.
        self._substitute = {n: t for n, t in substitute.fitted_to(live).items() if t.shape == live[n].shape}
        # Buffers drift apart between DDP's broadcasts. Stashing each rank's own and putting them back would make the
        # next step differ from that of a run resumed here, which has rank 0's everywhere.
        _share_buffers(module)
        self.live = {name: live[name].detach().clone() for name in self._substitute}
        self._swap_in()
        _share_buffers(module)
        self._substitute = {
            name: tensor if isinstance(live[name], nn.Parameter) else live[name].clone()
            for name, tensor in self._substitute.items()
        }

    def undo(self) -> None:
        self._load(self.live)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Have the live weights in the module for the length of a block."""
        self.undo()
        try:
            yield
        finally:
            self._swap_in()

    def _swap_in(self) -> None:
        self._load(self._substitute)

    def _load(self, tensors: dict[str, Tensor]) -> None:
        targets = named_tensors(self._module)
        for name, tensor in tensors.items():
            if targets[name].shape != tensor.shape:  # a buffer that the evaluation has resized
                targets[name].data = torch.empty_like(tensor, dtype=targets[name].dtype)
        copy_all([targets[name] for name in tensors], [t.to(targets[name].device) for name, t in tensors.items()])
        apply_masks(self._module, self._pruned)


@torch.no_grad()
def _share_buffers(module: nn.Module) -> None:
    if rank_and_world_size()[1] > 1:
        for tensor in named_tensors(module).values():
            if not isinstance(tensor, nn.Parameter):
                dist.broadcast(tensor, src=0)
