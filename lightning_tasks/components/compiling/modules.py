"""``--compile true`` for a module that is not ours."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_tasks.components.compiling.compiler import Compiler
from lightning_tasks.runtime import internals


class ModuleCompiler(Compiler):
    """Compiles the calls that a training step makes of the module itself and of the networks in it.

    The step itself stays eager, since it logs and updates metrics, and so could not be run again for the check.
    """

    is_in_step_with_ranks = owns_backward = False

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        networks = [net for net in _networks(trainer.lightning_module) if not internals.is_diverted(net)]
        for network in networks:
            internals.divert_calls(network, partial(self._forward, trainer, network))
        try:
            yield
        finally:
            for network in networks:
                internals.divert_calls(network, None)

    def _forward(self, trainer: Trainer, network: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or self.is_busy or not trainer.training or _is_redirected(network):
            return internals.call_undiverted(network, keywords, *arguments)
        return self.call(internals.call_undiverted, network, keywords, *arguments)


def _is_redirected(network: nn.Module) -> bool:
    """Whether this call is DDP's, for which Lightning has put the training step in the place of ``forward``."""
    return isinstance(network, LightningModule) and getattr(network.forward, "__self__", None) is not network


def _networks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the module, and those of its children that have weights and layers, looking into lists and dicts."""
    is_container = isinstance(module, nn.ModuleList | nn.ModuleDict)
    if not is_container and any(True for _ in module.children()) and any(True for _ in module.parameters()):
        yield module
    if is_container or isinstance(module, LightningModule):
        for child in module.children():
            yield from _networks(child)
