"""Weights from a file: cursivetransformer's checkpoint, a bare state dict, or our own checkpoint."""

import json
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from lightning_tasks.handwriting.network import Architecture
from lightning_tasks.runtime.checkpoint_format import ENTRY, Weights, chosen_weights
from lightning_tasks.runtime.errors import InputError
from lightning_tasks.runtime.state_dicts import (
    SavedNetwork,
    is_state_dict,
    read_weights_file,
    with_prefix,
    without_wrappers,
)

ARCHITECTURE = tuple(field.name for field in fields(Architecture))
# What a model has learned about its writer besides the weights.
HAND = ("alphabet", "start_heights", "words_per_example", "longest_word")

_TALL_START = -0.18


def original_start_height(character: str) -> float | None:
    """Where the original sets down the first point of a word that begins so, if it says."""
    if character.islower() or character in ".,SGJ":
        return 0.0
    is_tall = (character.isupper() or character.isdigit() or character in "()\"'!") and character not in "IZ12"
    return _TALL_START if is_tall else None


def read_saved_hand(path: Path, weights: Weights) -> SavedNetwork:
    checkpoint = read_weights_file(path, weights)
    if checkpoint.get(ENTRY, {}).get("task") == "HandwritingTask":
        state, name = chosen_weights(checkpoint, weights, path)
        settings = {key: checkpoint["hyper_parameters"][key] for key in (*ARCHITECTURE, *HAND)}
        optimizer = next(iter(checkpoint.get("optimizer_states", [])), None)
        return SavedNetwork(path, with_prefix(state, "network."), settings, name, optimizer)
    state = checkpoint.get("model_state_dict", checkpoint)
    state = without_wrappers(state) if is_state_dict(state) else {}
    tables = {name: state.get(f"transformer.{name}.weight") for name in ("wte", "wpe", "wce", "wcpe")}
    if any(table is None or table.dim() != 2 for name, table in tables.items() if name != "wpe"):
        raise InputError(f"{path}: holds no handwriting model. Give the original's .pt file, or a run's checkpoint.")
    shapes = {name: table.shape for name, table in tables.items() if table is not None}
    settings = {
        "num_layers": len({key.split(".")[2] for key in state if key.startswith("transformer.h.")}),
        "width": shapes["wte"][1],
        "text_width": shapes["wce"][1],
        "max_text_length": shapes["wcpe"][0],
        "rotary": "wpe" not in shapes,
    } | ({"max_length": shapes["wpe"][0]} if "wpe" in shapes else {})
    state = {key: value for key, value in state.items() if not key.endswith(".attn.bias")}  # the causal masks
    extras = checkpoint.get("optimizer_state_dict"), checkpoint.get("scheduler_state_dict")
    return SavedNetwork(path, state, settings | _described(path), "live", *extras)


def _described(path: Path) -> dict[str, Any]:
    """What ``export`` wrote beside its weights."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        description = json.loads(path.with_suffix(".json").read_bytes())
        if path.suffix.lower() == ".safetensors" and description["task"] == "HandwritingTask":
            return {key: description[key] for key in (*ARCHITECTURE, *HAND)}
    return {}
