"""Config files, command-line options and Python overrides, as one list in which later ones win. Imports no torch."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lightning_tasks.core.console import display_path
from lightning_tasks.core.errors import InputError, suggest
from lightning_tasks.core.files import PathLike, absolute
from lightning_tasks.settings.config_file import parse_yaml, read_config
from lightning_tasks.settings.presets import PRESET_FOLDER, find_config

# In the order in which config.yaml has them.
CALLBACK_SECTIONS = ("staged_lr", "adaptive_weight_decay", "brenorm", "lookahead", "swa", "ema")
SECTIONS = ("model", "data", "trainer", *CALLBACK_SECTIONS, "checkpoint", "logger")
PLAIN_KEYS = ("seed_everything", "stages", "name", "time_limit", "ckpt_path")
SECTION_ON, NULL = "{}", "null"
# TensorBoard is written either way.
_LOGGERS = {"wandb": SECTION_ON, "true": SECTION_ON, "tensorboard": NULL, "false": NULL, NULL: NULL}


@dataclass(frozen=True)
class Option:
    """One setting, with its value as it would be typed on the command line.

    ``file`` is where it was written, if not on the command line; ``layer`` counts the configs before it.
    """

    key: str
    text: str
    file: str | None
    layer: int

    @property
    def section(self) -> str:
        return self.key.partition(".")[0]

    @property
    def setting(self) -> str:
        """The key down to a constructor argument, without what it says about the argument's parts."""
        return ".".join(self.key.split(".")[:2]).removesuffix("+")

    def error(self, problem: str, key: str | None = None) -> InputError:
        return InputError(f"{self.file + ': ' if self.file else ''}{key or self.key}: {problem}")


@dataclass
class ConfigSources:
    """What the user asked for. The first config is layer 0, and the overrides come after all configs."""

    configs: list[Path] = field(default_factory=list)
    options: list[Option] = field(default_factory=list)

    @classmethod
    def of(cls, configs: Sequence[PathLike], overrides: Sequence[tuple[str, Any]] = ()) -> Self:
        """Read the configs. An override's value is text as on the command line, or a plain Python value."""
        paths = [find_config(name) for name in configs]
        options = []
        for layer, (name, path) in enumerate(zip(configs, paths, strict=True)):
            options += flatten(read_config(path), str(name), layer)
        for key, value in overrides:
            options += flatten({key: value}, None, max(len(paths), 1))
        return cls(paths, options)

    def describe(self) -> str:
        """Which files and presets were used."""
        return ", ".join(f"{p.name} (preset)" if p.parent == PRESET_FOLDER else display_path(p) for p in self.configs)


def flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config by ``section.argument``. A section's own key says whether it is on."""
    values = {}
    for name, value in config.items():
        if name not in SECTIONS:
            values[name] = value
            continue
        values[name] = "off" if value is None else value.get("class_path", "on")
        arguments = {} if value is None else value.get("init_args", value)
        values |= {f"{name}.{key}": argument for key, argument in arguments.items()}
    return values


def chooses_validation_data(key: str) -> bool:
    """Whether scores under two values of this setting are of different items."""
    is_about_data = key.startswith(("data.", "trainer.limit_val")) and key not in (
        "data.val_batch_size",
        "data.cache_path",
        "data.test_path",
    )
    return is_about_data and (key.endswith("path") or "val_" in key)


def flatten(config: Mapping[str, Any], file: str | None, layer: int) -> list[Option]:
    """The options that a nested config stands for. Within one config no setting may come twice."""
    options: dict[str, Option] = {}
    for key, value in config.items():
        for option in _options(str(key), value, file, layer):
            if option.key in options:
                raise option.error("is set twice. Keep one.")
            options[option.key] = option
    return list(options.values())


def _options(key: str, value: Any, file: str | None, layer: int) -> Iterator[Option]:
    section, *rest = key.split(".")
    rest = rest[1:] if rest[:1] == ["init_args"] else rest
    if section.partition("[")[0] == "stages" and key != "stages":
        raise Option(key, "", file, layer).error("cannot be set alone. Give the whole list of stages, or their names.")
    if section not in SECTIONS and (section not in PLAIN_KEYS or rest):
        nearest = suggest(section, [*SECTIONS, *PLAIN_KEYS])
        raise Option(key, "", file, layer).error(f"unknown key. {nearest}")
    if key == "logger" and isinstance(value, str) and not value.lstrip().startswith("{") and "." not in value:
        if value.lower() not in _LOGGERS:
            raise Option(key, "", file, layer).error(f"got {value!r}; give wandb, or others as trainer.logger.")
        value = _LOGGERS[value.lower()]
    if section in SECTIONS and not rest:
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = parse_yaml(value, f"--{key}", text_levels=1)
        elif isinstance(value, str) and value.lower().endswith((".yaml", ".yml", ".json")):
            file, value = value, read_config(absolute(value), text_levels=1)
        if isinstance(value, Mapping):
            if not value:
                yield Option(section, SECTION_ON, file, layer)
            for name, part in value.items():
                yield from _options(f"{key}.{name}", part, file, layer)
            return
        if key != section and value is None:  # an empty init_args
            return
    key = ".".join([section, *rest])
    yield Option(key, _as_text(key, value), file, layer)


def _as_text(key: str, value: Any) -> str:
    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if isinstance(other, type):
            return f"{other.__module__}.{other.__qualname__}"
        if hasattr(other, "tolist"):  # NumPy and torch values
            return other.tolist()
        raise InputError(
            f"{key}: a {type(other).__name__} cannot be stored in the run's config. Give plain values, a class as "
            "class_path and init_args, and ready-made callbacks as fit(callbacks=[...])."
        )

    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return plain(value)
    return json.dumps(value, default=plain, ensure_ascii=False)
