"""Weights from a file: sota_imagenet's checkpoint, a bare state dict, or our own checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from lightning_tasks.runtime import checks
from lightning_tasks.runtime.checkpoint_format import ENTRY, Weights, chosen_weights, read_checkpoint
from lightning_tasks.runtime.errors import InputError
from lightning_tasks.runtime.state_dicts import load_strictly, with_prefix, without_wrappers
from lightning_tasks.vision.network import head_layers, output_width, replace_head

_ORIGINAL_HEAD = "last_linear."


@dataclass
class SavedClassifier:
    """``settings`` are the task's arguments, which only our own checkpoints have."""

    path: Path
    network: dict[str, Tensor]
    weights_name: str = "live"
    settings: dict[str, Any] = field(default_factory=dict)
    criterion: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, Any] | None = None

    def load_into(self, network: nn.Module, name: str) -> None:
        """Give the network a head as wide as the file's, and then all of the file's weights."""
        weights, heads = self.network, list(head_layers(network))
        if heads and not any(key.startswith(_ORIGINAL_HEAD) for key in network.state_dict()):
            weights = {
                f"{heads[0]}.{key.removeprefix(_ORIGINAL_HEAD)}" if key.startswith(_ORIGINAL_HEAD) else key: value
                for key, value in weights.items()
            }
        if (width := output_width(network, weights)) and width != output_width(network):
            replace_head(network, width)
        remedy = "Give the model that it was trained with, as model.name or model.network."
        load_strictly(network, weights, self.path, name, remedy)


def read_saved_classifier(path: Path, weights: Weights) -> SavedClassifier:
    checks.choice("init_weights", weights, ("auto", "live", "averaged"))
    checkpoint = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_checkpoint(path)
    if checkpoint.get(ENTRY, {}).get("task") == "VisionTask":
        state, name = chosen_weights(checkpoint, weights, path)
        network, criterion = with_prefix(state, "network."), with_prefix(state, "criterion.")
        optimizer = next(iter(checkpoint.get("optimizer_states", [])), None)
        return SavedClassifier(path, network, name, dict(checkpoint["hyper_parameters"]), criterion, optimizer)
    state = next((checkpoint[key] for key in ("state_dict", "model") if key in checkpoint), checkpoint)
    if ENTRY in checkpoint or not _is_state_dict(state):
        raise InputError(f"{path}: holds no image classifier. Give a state dict, or a checkpoint of a vision run.")
    if weights == "averaged":
        raise InputError(f"{path}: holds one set of weights, and does not say which. Leave out --weights.")
    optimizer = checkpoint.get("optimizer")
    return SavedClassifier(path, without_wrappers(state), optimizer=optimizer if isinstance(optimizer, dict) else None)


def _is_state_dict(state: Any) -> bool:
    return isinstance(state, Mapping) and bool(state) and all(isinstance(value, Tensor) for value in state.values())


def _read_safetensors(path: Path) -> dict[str, Any]:
    try:
        return dict(load_file(path))
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"{path}: cannot be read as safetensors ({error}). Check the path, or copy it again."
        ) from error
