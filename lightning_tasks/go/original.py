"""A network from a checkpoint: KataGo's own, from December 2024 to v1.17, or ours."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lightning_tasks.go.network import GoNetwork
from lightning_tasks.runtime import checks
from lightning_tasks.runtime.checkpoint_format import ENTRY, Weights, chosen_weights, read_checkpoint
from lightning_tasks.runtime.errors import InputError, SettingError
from lightning_tasks.runtime.files import read_text

_ENGINE_FILE_ENDINGS = (".bin.gz", ".bin", ".txt.gz", ".txt")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")
# Constants that early versions saved with the weights.
_OBSOLETE_KEYS = re.compile("score_belief_(offset|offset_bias|parity)_vector")
_MAX_CONFIG_BYTES = 1_000_000


@dataclass
class SavedNetwork:
    """What a checkpoint says about its network."""

    path: Path
    config: dict[str, Any]
    weights: dict[str, Tensor]
    weights_name: str
    samples: int = 0
    norm_baseline: float | None = None
    seki_average: tuple[float, float] = field(default=(0.0, 0.0))

    def fresh_network(self) -> GoNetwork:
        """A newly initialised network of the saved architecture."""
        try:
            return GoNetwork(self.config)
        except SettingError as error:
            raise InputError(f"{self.path}: config key {error}") from error

    def load_into(self, network: GoNetwork) -> None:
        """Copy the weights into the network, which they must fit exactly."""
        expected = network.state_dict()
        for name in sorted(expected.keys() | self.weights.keys()):
            saved = self.weights.get(name)
            if name not in expected or not isinstance(saved, Tensor) or saved.shape != expected[name].shape:
                raise InputError(f"{self.path}: {name} does not fit the file's own config. Use an unedited checkpoint.")
            if not torch.isfinite(saved).all():
                raise InputError(f"{self.path}: {name} is not finite, so that run diverged. Use an earlier checkpoint.")
        network.load_state_dict(self.weights)


def _plain_dict(default_factory: object = None) -> dict[Any, Any]:
    """Stands in for ``defaultdict(float)``, which torch's safe loader will not fill."""
    return {}


def read_saved_network(path: Path, weights: Weights = "auto") -> SavedNetwork:
    """Read either kind of checkpoint. For KataGo's, ``auto`` means the live weights."""
    checks.choice("init_weights", weights, ("auto", "live", "averaged"))
    if path.name.lower().endswith(_ENGINE_FILE_ENDINGS):
        raise InputError(
            f"{path}: this is a model file for the KataGo engine, which lacks parts that training needs. "
            "Give the network's checkpoint (model.ckpt) as init_from."
        )
    checkpoint = read_checkpoint(path, allow=[float, (_plain_dict, "collections.defaultdict")])
    if checkpoint.get(ENTRY, {}).get("task") == "GoTask":
        return _from_ours(checkpoint, weights, path)
    if not isinstance(checkpoint.get("model"), dict):
        raise InputError(f"{path}: holds no Go network. Give a checkpoint of KataGo's trainer or of a Go run.")
    return _from_katago(checkpoint, weights, path)


def _from_ours(checkpoint: dict[str, Any], weights: Weights, path: Path) -> SavedNetwork:
    state, name = chosen_weights(checkpoint, weights, path)
    own = checkpoint[ENTRY]["go"]
    seki = own["ranks"][0]["seki"]
    return SavedNetwork(
        path,
        checkpoint["hyper_parameters"]["architecture"],
        {key.removeprefix("network."): tensor for key, tensor in state.items()},
        name,
        samples=own["samples"],
        norm_baseline=own["norm_baseline"],
        seki_average=(float(seki["total"]), seki["weight"]),
    )


def _from_katago(checkpoint: dict[str, Any], weights: Weights, path: Path) -> SavedNetwork:
    state = checkpoint["model"]
    if weights == "averaged":
        state = dict(checkpoint.get("swa_model") or {})
        if not state.pop("n_averaged", 0):
            raise InputError(f"{path}: holds no averaged weights, as none had been taken yet. Use --weights live.")
    train_state, metrics = checkpoint.get("train_state") or {}, checkpoint.get("metrics") or {}
    # v1.17, which also keeps an input baseline, measures another norm over other tensors.
    baseline = None if "modelnorm_input_baseline" in train_state else train_state.get("modelnorm_normal_baseline")
    return SavedNetwork(
        path,
        _katago_config(checkpoint, path),
        {_WRAPPER_PREFIXES.sub("", key): tensor for key, tensor in state.items() if not _OBSOLETE_KEYS.search(key)},
        "averaged" if weights == "averaged" else "live",
        samples=int(train_state.get("global_step_samples", 0)),
        norm_baseline=None if baseline is None else float(baseline),
        seki_average=(
            float(metrics.get("moving_unowned_proportion_sum", 0.0)),
            float(metrics.get("moving_unowned_proportion_weight", 0.0)),
        ),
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
