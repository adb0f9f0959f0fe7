"""Reading a long prompt and decoding with a distilled memory, beside the stock model on SDPA.

    python benchmarks/memory_speed.py RUN [--tokens 8000] [--cache-size 0.125] [--rounds 3] [--device cpu]

RUN is one of memory-distill.yaml. Both sides are one call of transformers' ``generate``, on all of torch's threads.
"""

import argparse
import time
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from side_by_side import Metrics, compare
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_tasks.datamodules.memory.needles import Prose
from lightning_tasks.memory import evicting
from lightning_tasks.memory.distilled.policy import read_distilled

NEW_TOKENS = 64


def timed(model: Any, tokens: torch.Tensor, around: Any) -> Metrics:
    times = [time.perf_counter()]

    def note_time(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # waits for a GPU
        times.append(time.perf_counter())
        return scores

    block: AbstractContextManager[Any] = around()
    with block:
        lengths = {"min_new_tokens": NEW_TOKENS + 1, "max_new_tokens": NEW_TOKENS + 1}
        model.generate(tokens, attention_mask=torch.ones_like(tokens), logits_processor=[note_time], **lengths)
    return {"reading_seconds": times[1] - times[0], "decoded_tokens_per_s": NEW_TOKENS / (times[-1] - times[1])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    for flag, default in {"tokens": 8000, "cache-size": 0.125, "rounds": 3, "device": "cpu"}.items():
        parser.add_argument(f"--{flag}", type=type(default), default=default)
    options = parser.parse_args()
    saved = read_distilled(options.run)
    name, dtype = saved.settings["language_model"], torch.float32 if options.device == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="sdpa").to(options.device)
    text = Prose.built_in("test").text[: 6 * options.tokens]
    tokens = AutoTokenizer.from_pretrained(name).encode(text, verbose=False)[: options.tokens]
    prompt = torch.tensor([tokens], device=options.device)
    pruning = partial(evicting, model, saved.policy(cache_size=options.cache_size).for_text(len(tokens)))
    for around in (pruning, nullcontext):  # to warm up
        timed(model, prompt[:, :64], around)
    compare(partial(timed, model, prompt, pruning), partial(timed, model, prompt, nullcontext), options.rounds)
