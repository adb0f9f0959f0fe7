"""YAML as people save it, read into plain values. No torch is imported."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import read_text

MAX_CONFIG_BYTES = 1_000_000
_MAX_VALUES, _MAX_CHARACTERS = 100_000, 4 * MAX_CONFIG_BYTES  # with aliases expanded
# No-break spaces, as web pages give them, where YAML needs plain ones.
_PASTED_SPACES = re.compile(r"^[ \xa0-]+|[:,][ \xa0]+|\xa0#|\xa0$", re.MULTILINE)
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` as a number, which YAML 1.1 does not."""


_Loader.add_implicit_resolver(_TAG + "float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789")


def read_config(path: Path, text_levels: int = 2) -> dict[str, Any]:
    """Return the mapping in a config file, or with ``text_levels=1`` in the file of one section."""
    text = _PASTED_SPACES.sub(
        lambda found: found[0].replace("\xa0", " "), read_text(path, MAX_CONFIG_BYTES, "a YAML file")
    )
    if text.lstrip().startswith("{"):  # JSON, which unlike YAML may be indented with tabs
        text = text.replace("\t", " ")
    config = parse_yaml(text, str(path), text_levels)
    if config is None:
        raise InputError(f"{path}: is empty. Start from the output of `lightning-tasks presets go.yaml`.")
    if not isinstance(config, dict):
        raise InputError(f"{path}: not a config. Give YAML with sections such as model, data and trainer.")
    return config


def parse_yaml(text: str, source: str, text_levels: int) -> Any:
    """Parse a document, refusing repeated keys and Python tags.

    Scalars within ``text_levels`` of the top stay as they were typed, to be read by their setting's type. So ``no`` can
    be a name, and ``11:30:00`` a time.
    """
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        return None if root is None else _Converter(loader, source).convert(root, text_levels, "")
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{source}{line}: not valid YAML ({error.problem}). Indent with spaces, and quote text that has : or #."
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{source}: holds a control character. Save it as plain text.") from error
    except RecursionError as error:
        raise InputError(f"{source}: is nested too deeply, or refers to itself. Write the values out.") from error


class _Converter:
    def __init__(self, loader: _Loader, source: str) -> None:
        self.loader, self.source = loader, source
        self.values = self.characters = 0

    def convert(self, node: yaml.Node, text_levels: int, prefix: str) -> Any:
        self.values += 1
        if self.values > _MAX_VALUES:
            raise InputError(f"{self.source}: holds more than {_MAX_VALUES:,} values. Use fewer aliases.")
        self._count_text(node)
        kind = node.tag.removeprefix(_TAG)
        if kind == "map" and isinstance(node, yaml.MappingNode):
            return self._mapping(node, text_levels, prefix)
        if kind == "seq" and isinstance(node, yaml.SequenceNode):
            items = [self.convert(item, -1, prefix) for item in node.value]
            return _as_typed(node, items) if text_levels >= 0 else items
        if kind == "null":
            return None
        if isinstance(node, yaml.ScalarNode) and kind in ("str", "timestamp", "value", "int", "float", "bool"):
            try:
                is_text = text_levels >= 0 or kind not in ("int", "float", "bool")
                return node.value if is_text else self.loader.construct_object(node)
            except (ValueError, KeyError):
                return node.value
        raise InputError(f"{self._place(node)}: the tag {node.tag} is not supported. Write a plain value.")

    def _mapping(self, node: yaml.MappingNode, text_levels: int, prefix: str) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        written: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{self._place(key_node)}: a key must be a name. Write key: value.")
            self._count_text(key_node)
            if key_node.tag == _TAG + "merge":
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(part, yaml.MappingNode):
                        raise InputError(f"{self._place(part)}: only a mapping can be merged. Refer to one after <<.")
                    merged = self.convert(part, text_levels, prefix) | merged
                continue
            # Below the settings a key may be a number, as in a mapping from classes to their weights.
            key = (
                self.convert(key_node, -1, prefix)
                if text_levels <= 0 and key_node.tag == _TAG + "int"
                else key_node.value
            )
            if key in written:
                raise InputError(
                    f"{self._place(key_node)}: {prefix}{key} is already set on line {lines[key]}. Keep one."
                )
            depth = sum(part != "init_args" for part in str(key).split("."))
            written[key], lines[key] = (
                self.convert(value, text_levels - depth, f"{prefix}{key}."),
                key_node.start_mark.line + 1,
            )
        return merged | written

    def _count_text(self, node: yaml.Node) -> None:
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self.characters > _MAX_CHARACTERS:
            raise InputError(f"{self.source}: holds more than {_MAX_CHARACTERS:,} characters. Use fewer aliases.")

    def _place(self, node: yaml.Node) -> str:
        return f"{self.source}, line {node.start_mark.line + 1}"


def _as_typed(node: yaml.SequenceNode, items: list[Any]) -> list[Any] | str:
    """Leave a list as text, for its setting's type to read, if it may hold names such as ``007`` or ``1.10``."""
    if not all(isinstance(item, str | int | float) for item in items):
        return items
    typed = [
        json.dumps(item, ensure_ascii=False) if isinstance(item, str) else part.value
        for item, part in zip(items, node.value, strict=True)
    ]
    return items if typed == [json.dumps(item, ensure_ascii=False) for item in items] else f"[{', '.join(typed)}]"
