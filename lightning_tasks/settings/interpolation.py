"""``${data.batch_size}`` and OmegaConf's other interpolations in a config. No torch is imported."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.settings.config_file import MAX_CONFIG_BYTES, parse_yaml

MARK = "${"
_MAX_INTERPOLATIONS = 300
_UNRESOLVED = "???"  # OmegaConf's word for a value that must not be read yet
_Leaf = tuple[str, Any, Any, str]  # a setting, the container and the index at which its template stands, and that


def escaped(value: Any) -> Any:
    """Escape plain values, so that a config which holds them is read back without interpolation."""
    if isinstance(value, Mapping):
        return {key: escaped(part) for key, part in value.items()}
    if isinstance(value, list):
        return [escaped(part) for part in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def interpolate(texts: Mapping[str, str], templates: set[str], commands: tuple[str, ...]) -> dict[str, Any]:
    """Return the values of the ``templates`` among the texts of all settings, by keys such as ``model.lr``.

    A reference may name a setting with or without ``init_args``, and within the section of one of the commands.
    """
    from omegaconf import OmegaConf
    from omegaconf.errors import InterpolationToMissingValueError, MissingMandatoryValue, OmegaConfBaseException

    if sum(texts[key].count(MARK) for key in templates) > _MAX_INTERPOLATIONS:
        raise SettingError(min(templates), f"there are over {_MAX_INTERPOLATIONS} interpolations. Write values out.")
    config, places = OmegaConf.create(), {}
    pending: list[_Leaf] = []
    for key, text in texts.items():
        node, name = places[key] = _place(config, key, f"{key.partition('.')[0]}.class_path" in texts)
        node[name] = escaped(value := _value(text))
        pending += [(key, *leaf) for leaf in _templates(node, name, value)] if key in templates else []
    for command in commands:
        config[command] = {name: f"${{{name!s}}}" for name in config if name not in commands}
    for _, node, index, _ in pending:
        node[index] = _UNRESOLVED

    # One at a time, so that references which multiply each other are noticed while they are small.
    size = 0
    while pending:
        waiting = []
        for leaf in pending:
            key, node, index, template = leaf
            try:
                node[index] = template
                value = _plain(node[index])
            except (InterpolationToMissingValueError, MissingMandatoryValue):
                node[index] = _UNRESOLVED
                waiting.append(leaf)
                continue
            except OmegaConfBaseException as error:
                reason = str(error).partition("\n")[0]
                remedy = f"Set what it refers to, or for the text itself write \\{MARK}."
                raise SettingError(key, f"{template[:80]} cannot be resolved ({reason}). {remedy}") from error
            if (size := size + len(str(value))) > MAX_CONFIG_BYTES:
                raise SettingError(key, f"its references add up to over {MAX_CONFIG_BYTES:,} bytes. Use fewer.")
            node[index] = escaped(value)
        if len(waiting) == len(pending):
            raise SettingError(waiting[0][0], f"{waiting[0][3][:80]} refers to itself in the end. Write a value.")
        pending = waiting
    return {key: _plain(node[name]) for key, (node, name) in places.items() if key in templates}


def _place(config: Any, key: str, has_class: bool) -> tuple[Any, str]:
    """Return where LightningCLI would have a setting, for relative references, and link the other spelling to it."""
    section, _, name = key.partition(".")
    if not name:
        return config, section
    if section not in config:
        config[section] = {"init_args": {}}
    outer = config[section]
    if has_class and name != "class_path":
        if name.isidentifier():
            outer[name] = f"${{.init_args.{name}}}"
        return outer["init_args"], name
    if name.isidentifier():
        outer["init_args"][name] = f"${{..{name}}}"
    return outer, name


def _value(text: str) -> Any:
    with suppress(InputError):
        value = parse_yaml(text, "", text_levels=-1)
        # A name such as {epoch}-${model.width} is no YAML, but {epoch} is.
        is_structure = text.startswith("[") or (text.startswith("{") and ":" in text)
        if is_structure or isinstance(value, int | float) or text == "null":
            return value
    return text


def _templates(node: Any, index: Any, value: Any) -> Iterator[tuple[Any, Any, str]]:
    if isinstance(value, str) and MARK in value:
        yield node, index, value
    for inner, part in (
        value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ())
    ):
        yield from _templates(node[index], inner, part)


def _plain(value: Any) -> Any:
    from omegaconf import OmegaConf

    return OmegaConf.to_container(value, resolve=True, throw_on_missing=True) if OmegaConf.is_config(value) else value
