"""The settings in which runs differ."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_tasks.core.console import display_path

_AUTOMATIC_NAME = re.compile(r"-[0-9a-f]{8}( and \d+ more seeds?)?$")
_MOST_IN_A_LABEL = 3


def differing_settings(runs: Sequence[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Return each differing key with its value in every run, as text that is empty where a run lacks the key.

    A callback that is off in some runs is one difference, and not one for each of its arguments. So is a list of
    stages that some runs lack.
    """
    differences = {}
    for key in dict.fromkeys(key for settings in runs for key in settings):
        parts = [_leaves(key, settings[key]) if key in settings else None for settings in runs]
        if {key: "null"} in parts and any(leaves and key not in leaves for leaves in parts):
            differences[key] = ["" if leaves is None else leaves.get(key, "given") for leaves in parts]
            parts = [None if leaves and key in leaves else leaves for leaves in parts]
        present = [leaves for leaves in parts if leaves is not None]
        for leaf in dict.fromkeys(leaf for leaves in present for leaf in leaves):
            if len({leaves.get(leaf) for leaves in present}) > 1:
                differences[leaf] = [(leaves or {}).get(leaf, "") for leaves in parts]
    return differences


def chart_labels(runs: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return labels for automatically named runs, each saying what sets the run apart from the others of its model.

    Such a name is cut to a fixed length, which may leave out the very value that a sweep varies.
    """
    labels = {}
    for model in {settings.get("model") for settings in runs.values()}:
        alike = {name: settings for name, settings in runs.items() if settings.get("model") == model}
        differences = differing_settings(list(alike.values()))
        # A setting that was given comes with many that follow from it, such as the rates of the stages.
        keys = sorted(differences, key=lambda key: ("[" in key, -len(set(differences[key]))))[:_MOST_IN_A_LABEL]
        keys = [key for key in keys if "[" not in key] or keys
        for row, name in enumerate(alike):
            if keys and _AUTOMATIC_NAME.search(name):
                labels[name] = ", ".join(f"{key.rpartition('.')[2]}={differences[key][row][-20:]}" for key in keys)
    counts = Counter(labels.values())
    return {name: label for name, label in labels.items() if counts[label] == 1}


def _leaves(key: str, value: Any) -> dict[str, str]:
    """Take stages and phases apart into single values, since runs mostly differ in one number of them."""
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
