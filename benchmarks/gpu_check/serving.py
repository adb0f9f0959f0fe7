"""Reading and decoding with a distilled memory at an eighth of the cache, and with the stock model on SDPA.

The model has SmolLM2-1.7B's shape and random weights. The scorer is random too, with budgets as uneven as a real one's.
"""

import time
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.gpu_check.jobs import Case, Measured, Skipped, alone

OURS, STOCK = "ours", "the stock model"
_SHAPE = {"num_hidden_layers": 24, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
_TINY_SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
_FULL_CACHE_BYTES = 1.6e9  # of one row
GIGABYTES = 64
_ROUNDS = 2  # of which the best counts
WARM_UP_STEPS = 3


class Serving(NamedTuple):
    """One comparison. ``target_ratio`` is the least that our speed should be of the stock model's."""

    name: str
    target_ratio: float
    batch: int | None = None  # None for reading
    is_captured: bool = False
    interval: int = 4096  # as in the preset and the shipped scorers

    def title(self, runner: str) -> str:
        return f"{self.name}, {runner}"


COMPARISONS = (
    Serving("Reading 8,000 tokens", 1 / 1.3),
    Serving("Reading 8,000 tokens in one interval", 1 / 1.3, interval=8192),
    Serving("Decoding at batch 1", 1, 1),
    Serving("Decoding at batch 32", 3, 32),
    Serving("Decoding at batch 1 in a CUDA graph", 1, 1, is_captured=True),
    Serving("Decoding at batch 32 in a CUDA graph", 3, 32, is_captured=True),
)


def greedy_step(model: Any, cache: Any, tokens: Tensor, positions: Tensor) -> Callable[[], None]:
    """Return a function that decodes one token, and writes the next (rows, 1) tokens and positions over these."""
    from lightning_tasks.memory.cache.attention import cache_argument

    @torch.no_grad()
    def step() -> None:
        logits = model(tokens, position_ids=positions, **{cache_argument(model): cache}).logits
        tokens.copy_(logits.argmax(-1))
        positions.add_(1)

    return step


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Take some steps on a side stream, as torch asks, and return the replay of a CUDA graph of one more."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def tokens_per_second(serving: Serving, runner: str, case: Case) -> Measured:
    if serving.is_captured and not case.is_cuda:
        raise Skipped("it needs CUDA")
    side, prompt = _side(runner, case, serving.interval)
    side.read(prompt)
    if serving.batch is None:
        measure, size = lambda: prompt.shape[1] / side.read(prompt), f"{prompt.shape[1]:,} tokens"
    else:
        batch, decode = _fitting(serving.batch, case), _decode_captured if serving.is_captured else type(side).decode
        measure, size = partial(decode, side, batch), f"batch {batch}"
    measure()  # cuDNN plans the stock model's attention for each new length
    with alone(case):
        speed = max(measure() for _ in range(_ROUNDS))
    return Measured(f"{speed:,.0f} tokens/s; {size}", {"speed": speed})


def _side(runner: str, case: Case, interval: int) -> tuple[Any, Tensor]:
    from benchmarks.memory_speed import sides

    model, prompt, policy = _prepared(case)
    ours, stock = sides(model, replace(policy, interval=interval), prompt)
    return ours if runner == OURS else stock, prompt


@cache
def _prepared(case: Case) -> tuple[Any, Tensor, Any]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    if case.is_cuda:
        torch.cuda.set_device(torch.device(case.device).index or 0)
    torch.manual_seed(0)
    is_large = case.is_full_size and case.is_cuda
    config = LlamaConfig(**_SHAPE if is_large else _TINY_SHAPE, vocab_size=49152, max_position_embeddings=8192)
    config.pad_token_id = 0
    with torch.device(case.device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
    prompt = torch.randint(3, config.vocab_size, (1, 8000 if is_large else 200), device=case.device)
    return model, prompt, _random_policy(config)


def _random_policy(config: Any) -> Any:
    from lightning_tasks.memory import DistilledPolicy
    from lightning_tasks.memory.distilled.scorer import TokenScorer

    layers, heads = config.num_hidden_layers, config.num_attention_heads
    scorer = TokenScorer(layers, heads, config.hidden_size).state_dict()
    scorer = {name: torch.randn_like(part) for name, part in scorer.items()}
    scorer["quantiles"] = scorer["quantiles"].sort().values + 1.5 * torch.randn(layers, heads, 1)
    return DistilledPolicy(scorer, 0.125)


def _fitting(batch: int, case: Case) -> int:
    """Halve the batch until the stock model's cache leaves room on the GPU."""
    room = torch.cuda.get_device_properties(case.device).total_memory if case.is_cuda else 0
    while batch > 1 and case.is_cuda and batch * _FULL_CACHE_BYTES > 0.65 * room:
        batch //= 2
    return batch


def _decode_captured(side: Any, batch: int) -> float:
    """Return the tokens a second of a replayed step. Each side's last step is eager, and ours prunes in it."""
    from transformers import StaticCache

    from benchmarks.memory_speed import NEW_TOKENS

    seen, room = side.cache.get_seq_length(), WARM_UP_STEPS + 1 + NEW_TOKENS
    tokens = side.tokens[:, -1:].repeat(batch, 1)
    positions = torch.full_like(tokens, seen)

    with side.around() as eviction:
        if eviction is None:
            held = StaticCache(config=side.model.config, max_cache_len=(seen + room + 63) // 64 * 64)
            for number, layer in enumerate(side.cache.layers):
                held.update(*(part.expand(batch, -1, -1, -1) for part in (layer.keys, layer.values)), number)
        else:
            held = deepcopy(side.cache)
            held.batch_repeat_interleave(batch)
        step = greedy_step(side.model, held, tokens, positions)
        with nullcontext() if eviction is None else held.reserved(room):
            replay = captured(step)
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(NEW_TOKENS - 1):
                replay()
        step()
    torch.cuda.synchronize()
    return batch * NEW_TOKENS / (time.perf_counter() - started)
