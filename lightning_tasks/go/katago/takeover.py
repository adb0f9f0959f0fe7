"""Resuming from KataGo's trainer: restoring what its checkpoint holds besides the weights and the task's counters."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.callbacks.adaptive_weight_decay import AdaptiveWeightDecay
from lightning_tasks.callbacks.batch_renorm_schedule import BatchRenormSchedule
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.callbacks.swa_snapshots import SWASnapshots
from lightning_tasks.datamodules.go.module import GoDataModule
from lightning_tasks.go.katago.exports import KataGoExports
from lightning_tasks.go.network import GoNetwork
from lightning_tasks.go.original import is_from_v117, plain_weight_names
from lightning_tasks.go.recipe import parameter_groups, v117_parameter_groups
from lightning_tasks.runtime.internals import datamodule_of
from lightning_tasks.runtime.singleton import callbacks_of


def take_over(trainer: Trainer, task: Any, checkpoint: Mapping[str, Any]) -> list[str]:
    """Give the optimiser, the callbacks and the data their state as training starts, and return what was found."""
    state, running = checkpoint.get("train_state") or {}, checkpoint.get("running_metrics") or {}
    pairs = {name: (total, running["weights"][name]) for name, total in running.get("sums", {}).items()}
    mean_norms = _mean_norms(pairs, is_from_v117(checkpoint), task.weight_norm_baselines)
    if is_from_v117(checkpoint):  # which measures other norms
        pairs = {name: pair for name, pair in pairs.items() if not name.startswith("norm_")}
    if trainer.is_global_zero:
        task.train_metrics.take_over(pairs)
    found = ["weights", *(["counters"] if state else [])]

    if states := _optimizer_states(task.network, trainer.optimizers[0], checkpoint.get("optimizer") or {}):
        trainer.optimizers[0].state.update(states)
        found.append("optimiser")

    average = dict(checkpoint.get("swa_model") or {})
    updates = int(average.pop("n_averaged", 0))
    for callback in [*callbacks_of(trainer, Callback), datamodule_of(trainer)]:
        if isinstance(callback, SWASnapshots):
            weights = {f"network.{name}": tensor.clone() for name, tensor in plain_weight_names(average).items()}
            counts = {"steps_since_update": 0, "samples_since_update": int(state.get("swa_sample_accum", 0))}
            callback.restore({"weights": weights if updates else {}, "updates": updates} | counts)
            callback.start(Coordinator.of(trainer))
            if updates:
                found.append("averaged weights")
        elif isinstance(callback, BatchRenormSchedule):
            limits = {"rmax": state.get("brenorm_rmax", 1.0), "dmax": state.get("brenorm_dmax", 0.0)}
            callback.restore(limits | {"moved_at_samples": None})
            callback.start(Coordinator.of(trainer))
        elif isinstance(callback, AdaptiveWeightDecay) and mean_norms:
            callback.restore(callback.state_dict() | mean_norms)
            callback.start(Coordinator.of(trainer))
        elif isinstance(callback, KataGoExports | GoDataModule):
            callback.take_over_katago_state(state)
    return found


def _mean_norms(pairs: Mapping[str, tuple[float, float]], of_v117: bool, steered: Collection[str]) -> dict[str, Any]:
    """Return AdaptiveWeightDecay's running means, if the checkpoint has them for the same groups."""
    groups = ("normal", "input") if of_v117 else ("normal",)
    found = [pairs.get(f"norm_{group}_batch", (0, 0)) for group in groups]
    if {*groups} != {*steered} or not all(weight > 0 for _, weight in found):
        return {}
    means = [torch.tensor((total / weight) ** 2 / 2 if of_v117 else total / weight) for total, weight in found]
    return {"mean_norms": dict(zip(groups, means, strict=True)), "mean_weight": found[0][1]}


def _optimizer_states(
    network: GoNetwork, optimizer: Optimizer, saved: Mapping[str, Any]
) -> dict[Tensor, dict[str, Tensor]]:
    """Return each parameter's saved state, or nothing for another kind of optimiser or groups that do not fit."""
    has_input_group = any(group.get("group_name") == "input" for group in saved.get("param_groups", []))
    groups = v117_parameter_groups(network) if has_input_group else parameter_groups(network)
    theirs: dict[Tensor, Mapping[str, Any]] = {}
    for group in saved.get("param_groups", []):
        parameters = list(groups.get(group.get("group_name"), {}).values())
        if len(parameters) != len(group["params"]):
            return {}
        group_states = [saved["state"].get(index, {}) for index in group["params"]]
        shapes = [buffer.shape for state in group_states if isinstance(buffer := state.get("momentum_buffer"), Tensor)]
        if group.get("use_muon") and shapes != [parameter.shape for parameter in parameters]:
            parameters.sort(key=lambda parameter: parameter.shape, reverse=True)  # as it has them on several devices
        theirs.update(zip(parameters, group_states, strict=True))
    states = {}
    for group in optimizer.param_groups:
        is_adam = "betas" in group and not group.get("muon")
        for parameter in group["params"]:
            state = theirs.get(parameter, {})
            tensors = {key: state.get(key) for key in (("exp_avg", "exp_avg_sq") if is_adam else ("momentum_buffer",))}
            if not all(
                isinstance(t, Tensor) and t.shape == parameter.shape and t.isfinite().all() for t in tensors.values()
            ):
                return {}
            states[parameter] = {key: torch.empty_like(parameter).copy_(state[key]) for key in tensors}
            if is_adam:
                states[parameter]["step"] = torch.tensor(float(state.get("step", 1)))
            rows = state.get("normuon_v")
            if optimizer.defaults.get("normuon") and isinstance(rows, Tensor) and rows.shape == parameter.shape[:1]:
                states[parameter]["normuon_v"] = rows.to(parameter, copy=True)
    return states
