"""The traced step of a built-in task, whose update of SGD, Adam, AdamW or Muon takes a few launches and no wait.

SGD and Adam use torch's fused kernels, and Muon is traced with its rate and decay in a tensor. All three skip a step of
a gradient scaler on the device. They work on the optimiser's own state, so a run can switch at any step.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from lightning_tasks.components.compiling.compiler import Compiler
from lightning_tasks.components.muon import MuonAdamW, muon_update, states_of
from lightning_tasks.runtime import internals

_LEFT_TO_TORCH = ("dampening", "amsgrad", "maximize", "differentiable", "capturable", "fused")
Group = dict[str, Any]


class TaskCompiler(Compiler):
    """The compiler of a built-in task, which hands it the functions of its step."""

    _has_checked_muon = False

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        optimizer, device = trainer.optimizers[0], trainer.strategy.root_device
        is_plain = not any(group.get(key) for group in optimizer.param_groups for key in _LEFT_TO_TORCH)
        is_known = type(optimizer) in (SGD, Adam, AdamW, MuonAdamW) and is_plain and not trainer.lr_scheduler_configs
        # A CPU launches no kernels, and there the update would not repay its compiling.
        if not is_known or device.type == "mps" or (self.mode == "auto" and device.type == "cpu"):
            yield
            return
        step = Optimizer.profile_hook_step(lambda _, closure=None: self._step(optimizer, closure))
        vars(optimizer)["step"] = MethodType(step, optimizer)  # with its hooks, which Lookahead needs
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._has_checked_muon = False
        try:
            _lay_out_states(optimizer, device)
            with nullcontext() if scaler is None else internals.leaving_skips_to_the_optimizer(scaler):
                yield
        finally:
            del vars(optimizer)["step"]
            _lay_out_states(optimizer, torch.device("cpu"))

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None) -> Any:
        loss, overflow = None if closure is None else closure(), getattr(optimizer, "found_inf", None)
        with torch.no_grad():
            groups = [(group, [w for w in group["params"] if w.grad is not None]) for group in optimizer.param_groups]
            groups = [(group, weights) for group, weights in groups if weights]
            of_muon = [pair for pair in groups if isinstance(optimizer, MuonAdamW) and pair[0]["muon"]]
            if self.is_on and self._took_muon_steps(optimizer, of_muon, overflow):
                for group, weights in groups:
                    if not (of_muon and group["muon"]):
                        (_sgd if isinstance(optimizer, SGD) else _adam)(optimizer, group, weights, overflow)
            elif overflow is None or not overflow:
                inspect.unwrap(type(optimizer).step)(optimizer)  # the hooks are running already
        return loss

    def _took_muon_steps(
        self, optimizer: Any, groups: list[tuple[Group, list[Tensor]]], overflow: Tensor | None
    ) -> bool:
        """Update the groups that take Muon's steps, or return False if their traced update is of no use."""
        if not groups:
            return True
        tensors = [[weights, _gradients(weights), *optimizer.muon_states(weights)] for _, weights in groups]
        changes = [tensor for of_group in tensors for part in of_group for tensor in part]
        values = [group[key] for group, _ in groups for key in ("lr", "weight_decay")]
        constants = [(group["momentum"], optimizer.defaults["ns_steps"]) for group, _ in groups]
        arguments = tensors, self.numbers("muon", values, changes[0]), constants
        # The check would prove nothing on a step that is skipped, and the first ones of a scaler all are.
        if not self._has_checked_muon and overflow is not None and overflow:
            return True
        self._has_checked_muon = self.admits(_muon, *arguments, overflow, changes=changes)
        if self._has_checked_muon:
            self.call(_muon, *arguments, overflow, changes=changes)
        return self._has_checked_muon


def _muon(tensors: list[Any], numbers: Tensor, constants: list[tuple[float, int]], overflow: Tensor | None) -> None:
    is_skipped = None if overflow is None else overflow > 0
    for (weights, gradients, buffers, squares), (lr, decay), (momentum, ns_steps) in zip(
        tensors, numbers.view(-1, 2), constants, strict=True
    ):
        muon_update(weights, gradients, buffers, squares, lr, decay, momentum, ns_steps, is_skipped)


def _sgd(optimizer: Optimizer, group: Group, weights: list[Tensor], overflow: Tensor | None) -> None:
    buffers: Any = states_of(optimizer, weights, "momentum_buffer") if group["momentum"] else [None] * len(weights)
    settings = {key: group[key] for key in ("lr", "weight_decay", "momentum", "dampening", "nesterov", "maximize")}
    sgd(weights, _gradients(weights), buffers, fused=True, found_inf=overflow, **settings)


def _adam(optimizer: Optimizer, group: Group, weights: list[Tensor], overflow: Tensor | None) -> None:
    means, squares = (states_of(optimizer, weights, name) for name in ("exp_avg", "exp_avg_sq"))
    counts = states_of(optimizer, weights, "step", lambda weight: weight.new_zeros((), dtype=torch.float32))
    settings = {key: group[key] for key in ("lr", "weight_decay", "eps")}
    settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True), amsgrad=False, maximize=False)
    settings["decoupled_weight_decay"] = isinstance(optimizer, MuonAdamW) or group["decoupled_weight_decay"]
    adam(weights, _gradients(weights), means, squares, [], counts, fused=True, found_inf=overflow, **settings)


def _gradients(weights: list[Any]) -> list[Tensor]:
    return [weight.grad for weight in weights]


def _lay_out_states(optimizer: Optimizer, counts_on: torch.device) -> None:
    """Give each state its weight's strides, which a loaded one may lack, and move Adam's counts of steps."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if name == "step":
                state[name] = value.to(counts_on)
            elif isinstance(value, Tensor) and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight).copy_(value)
