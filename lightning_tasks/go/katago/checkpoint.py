"""Converting our checkpoint into the form that KataGo's Python scripts read and write."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_tasks.components.state_dicts import first_non_finite
from lightning_tasks.core.errors import Diverged
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.recipe import GROUPS_OF_V117, follows_v117
from lightning_tasks.storage.checkpoint_format import ENTRY, write_checkpoint

WRITER = "written_by"  # KataGo ignores this key, and drops it when it saves
_SGD_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize", "params")
_V117_SETTINGS = (*_SGD_SETTINGS, "betas", "eps", "amsgrad")
_V117_OPTIMIZERS = {"sgd": "SGD", "adamw": "AdamW", "muon": "Muon", "normuon": "NorMuon"}


def as_katago_checkpoint(ours: Mapping[str, Any]) -> dict[str, Any]:
    """Return our checkpoint as plain dicts in the layout of its recipe. v1.17 also reads that of December 2024."""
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
    settings = ours["hyper_parameters"]
    if follows_v117(Architecture.from_config(settings["architecture"]), settings.get("recipe")):
        return _in_layout_of_v117(checkpoint, ours)
    # The state of AdamW and Muon has no place in that layout. KataGo starts them afresh.
    if settings["optimizer"] == "sgd" and ours.get("optimizer_states"):
        optimizer = ours["optimizer_states"][0]
        groups = [{key: g[key] for key in _SGD_SETTINGS} | {"group_name": g["name"]} for g in optimizer["param_groups"]]
        state = {
            index: {"momentum_buffer": saved["momentum_buffer"].cpu()} for index, saved in optimizer["state"].items()
        }
        checkpoint["optimizer"] = {"state": state, "param_groups": groups}
    return checkpoint


def _in_layout_of_v117(checkpoint: dict[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    """Convert to the layout of v1.17, which has other groups and records their L2 norm, not half its square."""
    task, decay = ours[ENTRY]["go"], ours["callbacks"].get("AdaptiveWeightDecay", {})
    checkpoint["config"] = dict(ours["hyper_parameters"]["architecture"])
    checkpoint["train_state"] |= {
        f"modelnorm_{g}_baseline": math.sqrt(2 * n) for g, n in task["norm_baselines"].items()
    }
    checkpoint["train_state"]["optimizer_name"] = _V117_OPTIMIZERS[ours["hyper_parameters"].get("optimizer", "sgd")]
    for table in (*checkpoint["running_metrics"].values(), *checkpoint["last_val_metrics"].values()):
        for name in [name for name in table if name.startswith("norm_")]:
            del table[name]
    for group, norm in decay.get("mean_norms", {}).items():
        checkpoint["running_metrics"]["sums"][f"norm_{group}_batch"] = math.sqrt(2 * norm) * decay["mean_weight"]
        checkpoint["running_metrics"]["weights"][f"norm_{group}_batch"] = decay["mean_weight"]
    if optimizers := ours.get("optimizer_states"):
        checkpoint["optimizer"] = _optimizer_of_v117(optimizers[0], on_several_devices=len(task["ranks"]) > 1)
    return checkpoint


def _optimizer_of_v117(ours: Mapping[str, Any], on_several_devices: bool) -> dict[str, Any]:
    states: list[dict[str, Any]] = []
    groups = []
    for group in sorted(ours["param_groups"], key=lambda group: GROUPS_OF_V117.index(group["name"])):
        group_states: list[dict[str, Any]] = [
            {key: int(t) if key == "step" else t.cpu().contiguous() for key, t in ours["state"].get(index, {}).items()}
            for index in group["params"]
        ]
        if group.get("muon") and on_several_devices and all(group_states):  # there its Muon sorts the weights by shape
            group_states.sort(key=lambda state: state["momentum_buffer"].shape, reverse=True)
        settings = {key: group[key] for key in _V117_SETTINGS if key in group}
        settings |= {"group_name": group["name"], "use_muon": group.get("muon", False)}
        if group.get("muon"):
            settings["adjust_lr_fn"] = "match_rms_adamw"
        groups.append(settings | {"params": list(range(len(states), len(states) + len(group_states)))})
        states += group_states
    return {"state": {index: state for index, state in enumerate(states) if state}, "param_groups": groups}


def with_plain_gammas(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the same network without v1.17's centred gammas, which earlier scripts load and silently misread."""
    config = dict(checkpoint["config"])
    if not config.pop("gamma_weight_decay_center_1", False):
        return checkpoint
    weights = {
        key: {name: tensor + 1 if name.endswith(".gamma") else tensor for name, tensor in checkpoint[key].items()}
        for key in ("model", "swa_model")
        if key in checkpoint
    }
    return checkpoint | weights | {"config": config}


def write_katago_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    """Write a checkpoint atomically, but never one with weights that would make the engine abort."""
    if bad := first_non_finite(checkpoint["model"]):
        raise Diverged(f"{bad} is not finite, so {path} was not written")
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
        states = [rank["train_metrics"][group] for rank in task["ranks"]]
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
