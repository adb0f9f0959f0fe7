"""One of our checkpoints in the form that KataGo's Python scripts read and write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_tasks.core.errors import RunFailed
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.storage.checkpoint_format import ENTRY, write_checkpoint

WRITER = "written_by"  # KataGo ignores this key, and drops it when it saves
_SGD_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize", "params")


def as_katago_checkpoint(ours: Mapping[str, Any]) -> dict[str, Any]:
    """Plain dicts in the layout of December 2024, which v1.17 reads too."""
    entry, callbacks = ours[ENTRY], ours["callbacks"]
    task, live = entry["go"], _network_weights(ours["state_dict"])
    average = callbacks.get(entry.get("weight_holders", {}).get("averaged", "SWASnapshots"), {})
    # KataGo's export ships the average whether or not it was ever updated, so until then it is the live weights.
    averaged = live | (_network_weights(average["weights"]) if average.get("updates") else {})
    seki = task["ranks"][0]["seki"]
    checkpoint = {
        "model": live,
        "swa_model": {"n_averaged": torch.tensor(average.get("updates", 0))}
        | {f"module.{name}": tensor for name, tensor in averaged.items()},
        "config": {"use_attention_pool": False} | ours["hyper_parameters"]["architecture"],
        "metrics": {
            "moving_unowned_proportion_sum": float(seki["total"]),
            "moving_unowned_proportion_weight": seki["weight"],
        },
        "running_metrics": _running_metrics(task, callbacks.get("AdaptiveWeightDecay", {})),
        "last_val_metrics": _validation_metrics(task.get("last_validation", {})),
        "train_state": _train_state(ours) | {"swa_sample_accum": average.get("samples_since_update", 0)},
        WRITER: {"program": "lightning-tasks"},
    }
    # The state of AdamW and Muon has no place in that layout. KataGo starts them afresh.
    for optimizer in (
        ours.get("optimizer_states", []) if ours["hyper_parameters"].get("optimizer", "sgd") == "sgd" else ()
    ):
        groups = [{key: g[key] for key in _SGD_SETTINGS} | {"group_name": g["name"]} for g in optimizer["param_groups"]]
        state = {index: {"momentum_buffer": own["momentum_buffer"].cpu()} for index, own in optimizer["state"].items()}
        checkpoint["optimizer"] = {"state": state, "param_groups": groups}
    return checkpoint


def with_plain_gammas(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The same network without v1.17's centred gammas, which the earlier scripts load and silently misread."""
    config = dict(checkpoint["config"])
    if not config.pop("gamma_weight_decay_center_1", False):
        return checkpoint
    weights = {
        key: {name: tensor + 1 if name.endswith(".gamma") else tensor for name, tensor in checkpoint[key].items()}
        for key in ("model", "swa_model")
        if key in checkpoint
    }
    return checkpoint | weights | {"config": config}


def readers_of(arch: Architecture) -> list[str]:
    """The versions of KataGo's scripts that implement an architecture."""
    doubly_nested = any("bottlenest2bottlenest2" in kind for _, kind in arch.block_kind)
    old, new = arch.version <= 15 and arch.activation != "silu", not (arch.use_attention_pool or doubly_nested)
    return [name for name, reads in (("December 2024", old), ("v1.17", new)) if reads]


def write_katago_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    """Atomically, and never with weights that would make the engine abort."""
    if bad := next((name for name, tensor in checkpoint["model"].items() if not tensor.isfinite().all()), None):
        raise RunFailed(f"Training diverged: {bad} is not finite, so {path} was not written. Lower the learning rate.")
    write_checkpoint(dict(checkpoint), path)


def _network_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix("network."): tensor.detach().to("cpu", torch.float32) for name, tensor in state.items()}


def _train_state(ours: Mapping[str, Any]) -> dict[str, Any]:
    task, callbacks, data = ours[ENTRY]["go"], ours["callbacks"], ours.get("GoDataModule", {})
    ledger = data.get("ledger", {})
    start, end = data.get("window") or (0, 0)
    used = {path for files in ledger.get("used", {}).values() for path in files.values()}
    state = {
        "global_step_samples": task["samples"],
        "modelnorm_normal_baseline": task["norm_baseline"],
        "train_steps_since_last_reload": ledger.get("samples_since_reload", 0),
        "export_cycle_counter": callbacks.get("KataGoExports", {}).get("epochs_since_export", 0),
        "window_start_data_row_idx": start,
        "total_num_data_rows": end,
        "old_train_data_dirs": sorted({str(Path(path).parent) for path in used}),
        "data_files_used": used,
    }
    if ledger.get("bucket_level") is not None:
        state |= {"train_bucket_level": ledger["bucket_level"], "train_bucket_level_at_row": ledger["bucket_mark"]}
    if renorm := callbacks.get("BatchRenormSchedule"):
        state |= {"brenorm_rmax": renorm["rmax"], "brenorm_dmax": renorm["dmax"]}
    return state


def _running_metrics(task: Mapping[str, Any], decay: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    pairs: dict[str, tuple[float, float]] = {}
    for group in ("losses", "steps", "settings", "totals"):
        states = [rank["figures"][group] for rank in task["ranks"]]
        totals = torch.stack([state["totals"] for state in states]).sum(dim=0)
        for name, (total, weight) in zip(states[0]["names"], totals.T.tolist(), strict=True):
            if group == "totals":
                pairs |= {"wsum": (total, weight), "nsamp": (weight, weight)}
            elif name != "wsum":
                pairs[f"{name}_sum" if group == "losses" else name] = (total, weight)
    # KataGo steers its weight decay by this one.
    if "normal" in decay.get("mean_norms", {}):
        norm = float(sum(decay["mean_norms"].get(name, 0) for name in ("normal", "input")))
        pairs["norm_normal_batch"] = (norm * decay["mean_weight"], decay["mean_weight"])
    return _sums_and_weights(pairs)


def _validation_metrics(line: Mapping[str, float]) -> dict[str, dict[str, float]]:
    pairs = {}
    for name, value in line.items():
        if name.startswith(("wsum", "nsamp", "norm_")):
            pairs[name] = (value, 1.0 if name.startswith("norm_") else line["nsamp"])
        else:
            pairs[f"{name}_sum"] = (value * line["nsamp"], line["nsamp"])
    return _sums_and_weights(pairs) if pairs else {}


def _sums_and_weights(pairs: Mapping[str, tuple[float, float]]) -> dict[str, dict[str, float]]:
    kept = {name: pair for name, pair in pairs.items() if pair[1] > 0}
    return {"sums": {name: p[0] for name, p in kept.items()}, "weights": {name: p[1] for name, p in kept.items()}}
