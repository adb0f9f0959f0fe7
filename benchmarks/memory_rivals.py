"""How many of the tokens that kvpress keeps of one prompt our SnapKV, KeyDiff and expected attention keep too.

    python benchmarks/memory_rivals.py [--model NAME]

kvpress needs an older transformers, so set ORIGINAL_PYTHONPATH to a folder made by ``pip install --no-deps --target
FOLDER kvpress==0.5.5 transformers==5.2.0 'tokenizers<0.23' 'huggingface_hub<2' fire termcolor cachetools``.
"""

import json
from typing import Any

import torch
from side_by_side import original, start_on_one_thread
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_tasks.datamodules.memory.needles import Prose
from lightning_tasks.memory import evicting
from lightning_tasks.memory.cache.baselines import baselines

TOKENS, CACHE_SIZE = 512, 128

if __name__ == "__main__":
    name = start_on_one_thread(__doc__, model="HuggingFaceTB/SmolLM2-135M-Instruct").model
    tokens = AutoTokenizer.from_pretrained(name).encode(Prose.built_in("val").text[: 10 * TOKENS])[:TOKENS]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    found: Any = original("kvpress_kept.py", name, json.dumps(tokens), CACHE_SIZE)
    for rule, layers in found.items():
        with torch.no_grad(), evicting(model, baselines(CACHE_SIZE, TOKENS)[rule]) as eviction:
            model(torch.tensor([tokens]))
        assert eviction.cache is not None
        ours = [set(head.tolist()) for layer in eviction.cache.positions() for head in layer]
        theirs = [head for layer in layers for head in layer]
        missing = sum(len(set(head) - own) for head, own in zip(theirs, ours, strict=True))
        print(f"{rule}: {missing:,} of {sum(map(len, theirs)):,} kept tokens differ")
