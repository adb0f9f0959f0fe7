"""A second copy of a module's tensors, as slow weights and averages need."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lightning_tasks.core.errors import InputError


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and saved buffers, under every name that its state dict gives them."""
    return {
        name: value
        for name, value in module.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and not is_lazy(value)
    }


def checksum(module: nn.Module) -> int:
    """Changes when the module's tensors do, and not when they move to another device."""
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
    """

    def __init__(self, with_buffers: bool) -> None:
        self.with_buffers = with_buffers
        self.tensors: dict[str, Tensor] = {}
        self._parameters: list[str] = []
        self._buffers: list[str] = []
        self._module: nn.Module | None = None
        self._live: dict[str, Tensor] = {}

    def bind(self, module: nn.Module, add_missing: bool) -> None:
        """Tie the copies to the module, on its device; with ``add_missing`` copy the tensors that have none yet."""
        self._module, self._live = module, named_tensors(module)
        self.check_fit(self._live)
        for name, live in self._live.items():
            if name in self.tensors:
                self.tensors[name] = self.tensors[name].to(live.device)
            elif add_missing and (live.requires_grad or (self.with_buffers and not isinstance(live, nn.Parameter))):
                dtype = torch.promote_types(live.dtype, torch.float32) if live.is_floating_point() else live.dtype
                self.tensors[name] = live.detach().to(dtype, copy=True)
        self._parameters = [name for name in self.tensors if isinstance(self._live[name], nn.Parameter)]
        self._buffers = [name for name in self.tensors if not isinstance(self._live[name], nn.Parameter)]

    def check_fit(self, live: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            if name not in live or live[name].shape != tensor.shape:
                raise InputError(f"The saved copy of {name} does not fit this module. Use the module that was trained.")

    @torch.no_grad()
    def move_towards_live(self, fraction: float, average_buffers: bool = False) -> None:
        """``copy += fraction * (live - copy)``. Buffers are copied instead, unless they are floats to be averaged."""
        if self._module is not None:
            # A module may replace a buffer rather than update it, so these are looked up afresh.
            self._live |= {name: self._module.get_buffer(name) for name in self._buffers}
        averaged_buffers = [name for name in self._buffers if average_buffers and self._live[name].is_floating_point()]
        moved = [] if fraction == 1 else self._parameters + averaged_buffers
        copied = list(self.tensors.keys() - set(moved))
        if moved:
            live = [self._live[name].to(self.tensors[name].dtype) for name in moved]
            torch._foreach_lerp_([self.tensors[name] for name in moved], live, fraction)
        copy_all([self.tensors[name] for name in copied], [self._live[name] for name in copied])

    def copy_to_live(self) -> None:
        """Overwrite the module's parameters with the copies."""
        copy_all([self._live[name] for name in self._parameters], [self.tensors[name] for name in self._parameters])
