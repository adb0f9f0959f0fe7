"""Eviction inside an ordinary transformers model, through its attention interface."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.extras import require_extra
from lightning_tasks.memory.cache.batch_cache import BatchCache
from lightning_tasks.memory.cache.layer_cache import CacheOptions, Update
from lightning_tasks.memory.cache.policy import Policy

IMPLEMENTATION = "evicting"
# Those whose logits the tests compare with the stock model's.
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gpt2", "gpt_neox")


def cache_shape(config: Any) -> tuple[int, int]:
    """The layers and KV heads of a model, if it is of a kind that is supported."""
    if config.model_type not in FAMILIES:
        raise InputError(f"Models of the type {config.model_type} are not supported. Use one of {', '.join(FAMILIES)}.")
    if getattr(config, "add_cross_attention", False):
        raise InputError("Cross-attention is not supported. Use a model that is only a decoder.")
    return config.num_hidden_layers, getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def use_our_attention(model: Any) -> None:
    """From now on each call of the model needs a ``BatchCache`` as the keyword ``batch_cache``."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    model.set_attn_implementation(IMPLEMENTATION)


class Eviction:
    """What ``evicting`` yields. ``cache`` is the ``BatchCache`` of the latest call, with its sizes and positions."""

    def __init__(self, policy: Policy, options: CacheOptions) -> None:
        self.policy, self.options = policy, options
        self.cache: BatchCache | None = None

    def before_forward(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from transformers import DynamicCache

        from lightning_tasks.memory.cache.stand_in_cache import take_over

        if decoder.training and torch.is_grad_enabled():
            raise InputError("No gradient flows through an evicting cache. Call model.eval() first.")
        names = list(inspect.signature(decoder.forward).parameters)
        kwargs = dict(zip(names, args, strict=False)) | kwargs
        inputs = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
        rows, columns = inputs.shape[:2]
        # transformers is renaming this argument, and takes either name meanwhile.
        key = "cache" if "cache" in names else "past_key_values"
        given = kwargs.pop("past_key_values", None), kwargs.pop("cache", None)
        stock = next((cache for cache in given if cache is not None), None)
        if stock is None and (decoder.config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]):
            stock = DynamicCache()
        self.cache = BatchCache(self.policy, rows, self.options)
        if stock is not None:
            self.cache = take_over(stock, self.cache, decoder.config.num_hidden_layers)
        mask = kwargs.get("attention_mask")
        if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
            raise InputError("A prepared attention mask is not supported. Give attention_mask as (rows, tokens).")
        self.cache.expect(None if mask is None else mask[:, -columns:].bool())
        return (), kwargs | {key: stock, "batch_cache": self.cache}


@contextmanager
def evicting(
    model: nn.Module, policy: Policy, *, chunk_size: int = 128, on_update: Callable[[Update], None] | None = None
) -> Iterator[Eviction]:
    """Within this block the model's cache is pruned, in ``generate`` and in plain calls. Afterwards it is as before.

    Args:
        model: A causal language model of transformers.
        policy: A ``MemoryPolicy``, or one of the baselines.
        chunk_size: The most queries whose attention weights are held at once. It does not change the results.
        on_update: Called with what each layer did at each update.
    """
    require_extra("memory", "evicting")
    hosted: Any = model
    policy.bind(*cache_shape(hosted.config))
    if (before := hosted.config._attn_implementation) == IMPLEMENTATION:
        raise InputError("This model is evicting already. Leave the outer block first.")
    eviction = Eviction(policy, CacheOptions(checks.count("chunk_size", chunk_size), on_update=on_update))
    use_our_attention(hosted)
    try:
        with hosted.base_model.register_forward_pre_hook(eviction.before_forward, with_kwargs=True):
            yield eviction
    finally:
        hosted.set_attn_implementation(before)


@torch.no_grad()
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batch_cache: BatchCache,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers hands over the rotated new tokens alone, and makes no mask for an implementation of ours."""
    # Under autocast the rotation leaves keys in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    output = batch_cache.attend(module.layer_idx, query, key, value, scaling, sliding_window)
    return output.transpose(1, 2).contiguous(), None
