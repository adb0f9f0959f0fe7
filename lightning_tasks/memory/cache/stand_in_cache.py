"""What transformers sees in place of its own cache: layers that count tokens, hold none, and pass row changes on."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from lightning_tasks.core.errors import InputError
from lightning_tasks.memory.cache.batch_cache import BatchCache


class _CountingLayer(DynamicLayer):
    is_croppable = False

    def __init__(self, cache: BatchCache | None) -> None:
        """Only the first layer is given the cache, so that a change of rows is made once."""
        super().__init__()
        self.cache, self.columns, self.is_expected = cache, 0, False

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_expected:
            raise InputError("This cache was filled under evicting(model, policy). Use it only within such a block.")
        self.columns, self.is_expected = self.columns + key_states.shape[2], False
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.columns

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.cache is not None:
            self.cache.select(beam_idx.tolist())

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.cache is not None:
            self.cache.select([row for row in range(len(self.cache)) for _ in range(repeats)])

    def reset(self) -> None:
        self.columns = 0

    def crop(self, *_: Any, **__: Any) -> None:
        raise InputError("An evicting cache cannot be cropped, since an eviction cannot be undone. Copy it beforehand.")


def take_over(stock: Any, fresh: BatchCache, layers: int) -> BatchCache:
    """Before a forward pass, return the cache behind transformers' own, which is ``fresh`` if that is still empty."""
    if type(stock) is not DynamicCache or stock.offloading:
        kind = "An offloaded cache" if type(stock) is DynamicCache else type(stock).__name__
        raise InputError(f"{kind} is not supported. Leave out cache_implementation, or give a plain DynamicCache.")
    if not stock.get_seq_length():
        stock.layers = [_CountingLayer(None if layer else fresh) for layer in range(layers)]
    first = stock.layers[0]
    if not isinstance(first, _CountingLayer) or first.cache is None:
        raise InputError(
            "This cache was filled without eviction. Give the whole prompt within evicting(model, policy)."
        )
    for layer in stock.layers:
        layer.is_expected = True  # type: ignore[union-attr]
    return first.cache
