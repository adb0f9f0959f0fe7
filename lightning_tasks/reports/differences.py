"""The settings in which runs differ."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_tasks.core.console import display_path


def differing_settings(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """For each such key its value in every run, as text, which is empty where a run lacks it.

    A callback that is off in some runs is one difference, and not one for each of its arguments. So is a list of
    stages that some runs lack.
    """
    differences = {}
    for key in dict.fromkeys(key for settings in runs for key in settings):
        parts = [_leaves(key, settings[key]) if key in settings else None for settings in runs]
        if {key: "null"} in parts and any(own and key not in own for own in parts):
            differences[key] = ["" if own is None else own.get(key, "given") for own in parts]
            parts = [None if own and key in own else own for own in parts]
        present = [own for own in parts if own is not None]
        for leaf in dict.fromkeys(leaf for own in present for leaf in own):
            if len({own.get(leaf) for own in present}) > 1:
                differences[leaf] = [(own or {}).get(leaf, "") for own in parts]
    return differences


def _leaves(key: str, value: Any) -> dict[str, str]:
    """Stages and phases are taken apart, since runs mostly differ in one number of them."""
    if isinstance(value, dict) and value:
        parts = {f"{key}.{name}": part for name, part in value.items()}
    elif isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
        parts = {f"{key}[{index}]": part for index, part in enumerate(value)}
    else:
        return {key: _as_text(value)}
    return {leaf: text for name, part in parts.items() for leaf, text in _leaves(name, part).items()}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return display_path(value) if Path(value).is_absolute() else value
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    # Twelve digits hide the rounding of a learning rate that was scaled, and make 8 and 8.0 alike.
    return f"{value:.12g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
