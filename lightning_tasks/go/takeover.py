"""Going on from KataGo's trainer: all that its checkpoint holds besides the weights and the task's own counters."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_tasks.callbacks.adaptive_weight_decay import AdaptiveWeightDecay
from lightning_tasks.callbacks.batch_renorm_schedule import BatchRenormSchedule
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.callbacks.swa_snapshots import SWASnapshots
from lightning_tasks.go.network import GoNetwork
from lightning_tasks.go.original import is_from_v117, plain_weight_names
from lightning_tasks.go.recipe import parameter_groups, v117_parameter_groups
from lightning_tasks.runtime.helpers import callbacks_of


def take_over(trainer: Trainer, task: Any, checkpoint: Mapping[str, Any]) -> list[str]:
    """At the start of training, give the optimiser, callbacks and data their state. Returns what was found."""
    state, running = checkpoint.get("train_state") or {}, checkpoint.get("running_metrics") or {}
    pairs = {name: (total, running["weights"][name]) for name, total in running.get("sums", {}).items()}
    if is_from_v117(checkpoint):  # which measures other norms
        pairs = {name: pair for name, pair in pairs.items() if not name.startswith("norm_")}
    if trainer.is_global_zero:
        task.figures.take_over(pairs)
    found = ["weights", *(["counters"] if state else [])]

    if momenta := _momenta(task.network, checkpoint.get("optimizer") or {}):
        for parameter, momentum in momenta:
            trainer.optimizers[0].state[parameter] = {"momentum_buffer": momentum.to(parameter, copy=True)}
        found.append("optimiser")

    average = dict(checkpoint.get("swa_model") or {})
    updates = int(average.pop("n_averaged", 0))
    for callback in [*callbacks_of(trainer), getattr(trainer, "datamodule", None)]:
        if isinstance(callback, SWASnapshots):
            weights = {f"network.{name}": tensor.clone() for name, tensor in plain_weight_names(average).items()}
            counts = {"steps_since_update": 0, "samples_since_update": int(state.get("swa_sample_accum", 0))}
            callback.restore({"weights": weights if updates else {}, "updates": updates} | counts)
            callback.start(Coordinator.of(trainer))
            found += ["averaged weights"] if updates else []
        elif isinstance(callback, BatchRenormSchedule):
            limits = {"rmax": state.get("brenorm_rmax", 1.0), "dmax": state.get("brenorm_dmax", 0.0)}
            callback.restore(limits | {"moved_at_samples": None})
            callback.start(Coordinator.of(trainer))
        elif isinstance(callback, AdaptiveWeightDecay) and pairs.get("norm_normal_batch", (0, 0))[1] > 0:
            total, weight = pairs["norm_normal_batch"]
            mean = {"mean_norms": {"normal": torch.tensor(total / weight)}, "mean_weight": weight}
            callback.restore(callback.state_dict() | mean)
            callback.start(Coordinator.of(trainer))
        elif take_over_state := getattr(callback, "take_over_katago_state", None):
            take_over_state(state)
    return found


def _momenta(network: GoNetwork, saved: Mapping[str, Any]) -> list[tuple[nn.Parameter, Tensor]]:
    """Each parameter with its SGD momentum; nothing for another optimiser, or groups that do not fit."""
    has_input_group = any(group.get("group_name") == "input" for group in saved.get("param_groups", []))
    groups = v117_parameter_groups(network) if has_input_group else parameter_groups(network)
    momenta: list[tuple[nn.Parameter, Tensor]] = []
    for group in saved.get("param_groups", []):
        parameters = list(groups.get(group.get("group_name"), {}).values())
        buffers = [saved["state"].get(index, {}).get("momentum_buffer") for index in group["params"]]
        if [parameter.shape for parameter in parameters] != [getattr(buffer, "shape", None) for buffer in buffers]:
            return []
        momenta += zip(parameters, buffers, strict=True)
    return momenta if all(momentum.isfinite().all() for _, momentum in momenta) else []
