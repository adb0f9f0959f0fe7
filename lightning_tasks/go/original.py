"""Reading a network from our checkpoint, from KataGo's of December 2024 to v1.17, or from an engine file."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from lightning_tasks.components.state_dicts import load_strictly, without_wrappers
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import read_text
from lightning_tasks.go.engine.model_reader import read_engine_file
from lightning_tasks.go.engine.process import is_engine_file
from lightning_tasks.go.network import GoNetwork
from lightning_tasks.storage.checkpoint_format import (
    ENTRY,
    DamagedCheckpoint,
    Weights,
    checkpoint_at,
    chosen_weights,
    read_checkpoint,
)

# Constants that early versions saved with the weights.
_OBSOLETE_KEYS = re.compile("score_belief_(offset|offset_bias|parity)_vector")
_MAX_CONFIG_BYTES = 1_000_000


@dataclass
class SavedNetwork:
    """A network's config and weights, with the counters that its checkpoint records."""

    path: Path
    config: dict[str, Any]
    weights: dict[str, Tensor]
    weights_name: str
    samples: int = 0
    norm_baseline: float | None = None
    seki_average: tuple[float, float] = (0.0, 0.0)
    seed: int = 0
    data_rows: int = 0  # of self-play, when it was saved
    v117_baselines: dict[str, float] = field(default_factory=dict)  # by group, each half a sum of squares
    began_as_engine_file: bool = False  # so it had none of the heads that only training uses

    def fresh_network(self) -> GoNetwork:
        """Return a newly initialised network of the saved architecture."""
        try:
            return GoNetwork(self.config)
        except SettingError as error:
            raise InputError(f"{self.path}: config key {error}") from error

    def load_into(self, network: GoNetwork) -> None:
        """Copy the weights into the network, which they must fit exactly."""
        load_strictly(network, self.weights, self.path, "the file's own config", "Use an unedited checkpoint.")


def _plain_dict(default_factory: object = None) -> dict[Any, Any]:
    """Stand in for ``defaultdict(float)``, which torch's safe loader refuses to fill."""
    return {}


def read_go_checkpoint(path: Path) -> dict[str, Any]:
    """Read our checkpoint, which has the key ``ENTRY``, or KataGo's. An engine file is returned in KataGo's form."""
    if is_engine_file(path):
        return dict(zip(("config", "model"), read_engine_file(path), strict=True))
    try:
        checkpoint = read_checkpoint(checkpoint_at(path), allow=[float, (_plain_dict, "collections.defaultdict")])
    except DamagedCheckpoint as error:
        if not path.is_file() or path.suffix.lower() == ".ckpt":
            raise
        raise InputError(f"{error} An engine file's name must end in .bin.gz, .bin, .txt.gz or .txt.") from error
    if checkpoint.get(ENTRY, {}).get("task") != "GoTask" and (
        ENTRY in checkpoint or not isinstance(checkpoint.get("model"), dict)
    ):
        raise InputError(f"{path}: holds no Go network. Give a checkpoint of KataGo's trainer or of a Go run.")
    return checkpoint


def has_average(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether the average was ever updated. KataGo saves one from the start, which holds the initial weights."""
    if ENTRY in checkpoint:
        return "averaged" in checkpoint[ENTRY].get("weight_holders", {})
    return bool((checkpoint.get("swa_model") or {}).get("n_averaged", 0))


def is_from_v117(checkpoint: Mapping[str, Any]) -> bool:
    """Return whether KataGo v1.17 wrote it. That version keeps a second baseline, and measures other norms."""
    return "modelnorm_input_baseline" in (checkpoint.get("train_state") or {})


def plain_weight_names(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict without the prefixes of DDP and torch.compile, and without obsolete constants."""
    return {key: tensor for key, tensor in without_wrappers(state).items() if not _OBSOLETE_KEYS.search(key)}


def saved_network(checkpoint: dict[str, Any], weights: Weights, path: Path) -> SavedNetwork:
    """Return a checkpoint's network with the chosen weights. For KataGo's, ``auto`` means the live ones."""
    return (_from_ours if ENTRY in checkpoint else _from_katago)(checkpoint, weights, path)


def read_saved_network(path: Path, weights: Weights = "auto") -> SavedNetwork:
    return saved_network(read_go_checkpoint(path), weights, path)


def _from_ours(checkpoint: dict[str, Any], weights: Weights, path: Path) -> SavedNetwork:
    state, name = chosen_weights(checkpoint, weights, path)
    task_state = checkpoint[ENTRY]["go"]
    seki = task_state["ranks"][0]["seki"]
    return SavedNetwork(
        path,
        checkpoint["hyper_parameters"]["architecture"],
        {key.removeprefix("network."): tensor for key, tensor in state.items()},
        name,
        samples=task_state["samples"],
        data_rows=(checkpoint.get("GoDataModule", {}).get("window") or (0, 0))[1],
        norm_baseline=task_state["norm_baseline"],
        seki_average=(float(seki["total"]), seki["weight"]),
        seed=checkpoint[ENTRY].get("config", {}).get("seed_everything", 0),
        v117_baselines=task_state["norm_baselines"] if "input" in task_state.get("norm_baselines", {}) else {},
        began_as_engine_file=task_state["began_as_engine_file"],
    )


def _from_katago(checkpoint: dict[str, Any], weights: Weights, path: Path) -> SavedNetwork:
    state = checkpoint["model"]
    if weights == "averaged":
        state = dict(checkpoint.get("swa_model") or {})
        if not state.pop("n_averaged", 0):
            raise InputError(f"{path}: holds no averaged weights, as none had been taken yet. Use --weights live.")
    train_state, metrics = checkpoint.get("train_state") or {}, checkpoint.get("metrics") or {}
    baseline = None if is_from_v117(checkpoint) else train_state.get("modelnorm_normal_baseline")
    return SavedNetwork(
        path,
        _katago_config(checkpoint, path),
        plain_weight_names(state),
        "averaged" if weights == "averaged" else "live",
        samples=int(train_state.get("global_step_samples", 0)),
        data_rows=int(train_state.get("total_num_data_rows", 0)),
        norm_baseline=None if baseline is None else float(baseline),
        seki_average=(
            float(metrics.get("moving_unowned_proportion_sum", 0.0)),
            float(metrics.get("moving_unowned_proportion_weight", 0.0)),
        ),
        v117_baselines={
            group: float(train_state[key]) ** 2 / 2
            for group in ("normal", "input")
            if is_from_v117(checkpoint) and (key := f"modelnorm_{group}_baseline") in train_state
        },
        began_as_engine_file=is_engine_file(path),
    )


def _katago_config(checkpoint: dict[str, Any], path: Path) -> dict[str, Any]:
    config, source = checkpoint.get("config"), path
    if config is None:
        source = path.with_name("model.config.json")
        if not source.is_file():
            raise InputError(f"{path}: holds no config. Put the network's {source.name} beside it.")
        try:
            config = json.loads(read_text(source, _MAX_CONFIG_BYTES))
        except json.JSONDecodeError as error:
            raise InputError(f"{source}, line {error.lineno}: not valid JSON ({error.msg}). Correct it.") from error
    if not isinstance(config, dict):
        raise InputError(f"{source}: the config is not a mapping of keys to values. Use KataGo's own.")
    return config
