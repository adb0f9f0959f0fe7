"""A text that has been read and pruned: putting questions to it, and keeping it in a file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional

from lightning_tasks.components.attention import fused_attention
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import atomic_write, reporting_write_errors
from lightning_tasks.core.privacy import with_home, without_home
from lightning_tasks.memory.cache.store import NewTokens, Store
from lightning_tasks.storage.results import writing_result

_ENTRY, _VERSION = "lightning_tasks.cache", 1
_PARTS = ("keys", "values", "positions")


@dataclass(frozen=True)
class PrunedText:
    """A pruned text: one row's stores for each layer, and the number of tokens that the text had.

    ``prompt_length`` includes the question if that was known, and has chosen LongRoPE's frequencies.
    """

    layers: list[list[Store]]
    seen: int
    prompt_length: int | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the keys and values."""
        return sum(store.nbytes for stores in self.layers for store in stores)

    @property
    def cache_size(self) -> float:
        """The number of tokens in the average head."""
        stores = [store for layer in self.layers for store in layer]
        return sum(store.heads * len(store) for store in stores) / sum(store.heads for store in stores)

    def save(self, path: Path, about: Mapping[str, Any]) -> None:
        """Write a safetensors file, with ``about`` as JSON in its header."""
        tensors = {
            f"{layer}.{number}.{name}": getattr(store, name).contiguous().cpu()
            for layer, stores in enumerate(self.layers)
            for number, store in enumerate(stores)
            for name in _PARTS
        }
        header = {"version": _VERSION, "seen": self.seen, "stores": list(map(len, self.layers))}
        header |= {"prompt_length": self.prompt_length, "about": without_home(dict(about))}
        with writing_result(path, "--save-cache") as staged, reporting_write_errors(path), atomic_write(staged) as file:
            file.write(save(tensors, {_ENTRY: json.dumps(header)}))

    @classmethod
    def load(cls, path: Path) -> tuple[Self, dict[str, Any]]:
        """Return a saved text, and the ``about`` that it was saved with."""
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()[_ENTRY])
                if header["version"] > _VERSION:
                    raise InputError(f"{path}: was written by a later release. Upgrade, or read the text again.")
                layers = [
                    [_checked(*(file.get_tensor(f"{layer}.{n}.{name}") for name in _PARTS)) for n in range(count)]
                    for layer, count in enumerate(header["stores"])
                ]
            seen, about = int(header["seen"]), with_home(dict(header["about"]), str(Path.home()))
            return cls(layers, seen, int(header.get("prompt_length") or seen)), about
        except InputError:
            raise
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, RecursionError) as error:
            refuse_other_kind(path, "a file that --save-cache wrote", expected=("safetensors",))
            raise InputError(f"{path}: cannot be read as a cache. Give a file that --save-cache wrote.") from error

    def to(self, device: torch.device, dtype: torch.dtype) -> "PrunedText":
        layers = [
            [Store(s.keys.to(device, dtype), s.values.to(device, dtype), s.positions.to(device)) for s in stores]
            for stores in self.layers
        ]
        return PrunedText(layers, self.seen, self.prompt_length)


def _checked(keys: Tensor, values: Tensor, positions: Tensor) -> Store:
    if keys.dim() != 4 or len(keys) != 1 or keys.shape != values.shape or keys.shape[:3] != positions.shape:
        raise ValueError("its tensors do not fit one another")
    return Store(keys, values, positions)


class Questions:
    """The attention of several questions at once, with a row for each of several prunings of one text.

    The questions lie one after another in a row, and each sees the text and itself alone. So the text is never copied,
    and nothing more is evicted.
    """

    def __init__(self, texts: Sequence[PrunedText], device: torch.device) -> None:
        self._texts = texts
        self._owners = self._positions = torch.empty(0, dtype=torch.long, device=device)
        self._keys_and_values: dict[int, tuple[Tensor, Tensor]] = {}  # each layer's keys and values of the questions

    def expect(self, owners: Sequence[int], positions: Sequence[int]) -> None:
        """Before a forward pass, note the question and the position of each coming token."""
        self._owners = torch.cat([self._owners, self._owners.new_tensor(owners)])
        self._positions = torch.cat([self._positions, self._positions.new_tensor(positions)])

    def attend(self, layer: int, tokens: NewTokens) -> Tensor:
        keys, values = tokens.key, tokens.value
        if earlier := self._keys_and_values.get(layer):
            keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
        self._keys_and_values[layer] = keys, values
        asking = self._positions[-len(tokens) :, None]
        is_same_question = (self._owners == self._owners[-len(tokens) :, None]) & (self._positions <= asking)
        if tokens.window is not None:
            is_same_question &= self._positions > asking - tokens.window
        rows = []
        for row, text in enumerate(self._texts):
            stores, heads = text.layers[layer], []
            parts = (part[row : row + 1].chunk(len(stores), 1) for part in (tokens.query, keys, values))
            for store, query, key, value in zip(stores, *parts, strict=True):
                visible = functional.pad(is_same_question, (len(store), 0), value=True)
                if tokens.window is not None:
                    visible = visible.repeat(1, query.shape[1], 1, 1)
                    positions = store.positions.repeat_interleave(query.shape[1] // store.heads, 1)
                    visible[..., : len(store)] = positions[:, :, None] > asking - tokens.window
                key, value = torch.cat([store.keys, key], 2), torch.cat([store.values, value], 2)
                heads.append(fused_attention(query, key, value, visible, scale=tokens.scale, enable_gqa=True))
            rows.append(torch.cat(heads, 1))
        return torch.cat(rows)
