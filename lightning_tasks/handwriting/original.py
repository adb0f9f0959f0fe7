"""Weights from a file: cursivetransformer's checkpoint, a bare state dict, or our own checkpoint."""

from dataclasses import replace
from pathlib import Path

from lightning_tasks.components.state_dicts import (
    SavedNetwork,
    open_weights,
)
from lightning_tasks.core.errors import InputError
from lightning_tasks.datamodules.handwriting.spec import HandwritingSpec
from lightning_tasks.handwriting.config import ARCHITECTURE
from lightning_tasks.storage.checkpoint_format import Weights

_DESCRIBED = (*ARCHITECTURE, *HandwritingSpec.model_fields)
_TALL_START = -0.18


def original_start_height(character: str) -> float | None:
    """Return the height at which the original starts a word that begins with this character, if it says."""
    if character.islower() or character in ".,SGJ":
        return 0.0
    is_tall = (character.isupper() or character.isdigit() or character in "()\"'!") and character not in "IZ12"
    return _TALL_START if is_tall else None


def read_saved_network(path: Path, weights: Weights) -> SavedNetwork:
    """Read a file's weights, with what it records of the architecture and of the writer."""
    file = open_weights(path, "HandwritingTask", weights)
    if file.kind != "foreign":
        saved = file.saved_network(_DESCRIBED)
        return replace(saved, settings=saved.settings | (file.settings.get("spec") or {}))
    state = file.foreign_state("model_state_dict") or {}
    tables = {name: state.get(f"transformer.{name}.weight") for name in ("wte", "wpe", "wce", "wcpe")}
    if any(table is None or table.dim() != 2 for name, table in tables.items() if name in ("wte", "wce")):
        raise InputError(f"{path}: holds no handwriting model. Give the original's .pt file, or a run's checkpoint.")
    shapes = {name: table.shape for name, table in tables.items() if table is not None}
    settings = {
        "num_layers": len({key.split(".")[2] for key in state if key.startswith("transformer.h.")}),
        "width": shapes["wte"][1],
        "text_width": shapes["wce"][1],
        "rotary": "wpe" not in shapes,
        "monotonic": "transformer.window.from_text.weight" in state,
        "reader": "reader.stem.weight" in state,
    } | {key: shapes[name][0] for key, name in (("max_length", "wpe"), ("max_text_length", "wcpe")) if name in shapes}
    state = {key: value for key, value in state.items() if not key.endswith(".attn.bias")}  # the causal masks
    extras = file.content.get("optimizer_state_dict"), file.content.get("scheduler_state_dict")
    return SavedNetwork(path, state, settings, "live", *extras)
