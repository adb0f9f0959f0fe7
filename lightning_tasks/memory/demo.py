"""The demonstration: a language of 113 words in which facts hide among fillers, and a tiny Llama that has learnt it.

``python -m lightning_tasks.memory.demo FOLDER`` trains that model anew.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from lightning_tasks.runtime import random_state

DEMO_MODEL = Path(__file__).parent / "demo_model"
FACTS_IN_A_TEXT = 4
ANIMALS = "ant bee cat dog elk fox hen owl".split()  # noqa: SIM905
COLOURS = "red blue green gold grey pink black white".split()  # noqa: SIM905
FILLERS = (  # noqa: SIM905
    "the a and of to in on at by for with from over under near past "
    "hill road tree river field stone cloud rain wind light path gate barn lake sand leaf"
).split()
START = "<start>"
VOCABULARY = [
    START,
    *FILLERS,
    *(f"{animal}={colour}" for animal in ANIMALS for colour in COLOURS),
    *(f"{animal}?" for animal in ANIMALS),
    *COLOURS,
]


def demo_text(words: int, draws: np.random.Generator) -> tuple[list[str], list[tuple[str, str]]]:
    """So many words, four of them facts such as ``fox=red``, and each fact's question and answer in random order."""
    text = [FILLERS[index] for index in draws.integers(len(FILLERS), size=words)]
    animals = [ANIMALS[index] for index in draws.permutation(len(ANIMALS))[:FACTS_IN_A_TEXT]]
    colours = [COLOURS[index] for index in draws.integers(len(COLOURS), size=FACTS_IN_A_TEXT)]
    for place, animal, colour in zip(draws.permutation(words), animals, colours, strict=False):
        text[place] = f"{animal}={colour}"
    return text, [(f"{animal}?", colour) for animal, colour in zip(animals, colours, strict=True)]


def train_demo_model(folder: Path, steps: int = 600, seed: int = 0) -> float:
    """Write a model and its tokenizer as transformers does, and return its accuracy on the last batch."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    ids = {word: index for index, word in enumerate(VOCABULARY)}
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    special = {"bos_token_id": ids[START], "eos_token_id": None}
    config = LlamaConfig.from_dict(
        {"vocab_size": len(ids), "num_hidden_layers": 2, "initializer_range": 0.1} | shape | special
    )
    with random_state.seeded_host(seed):
        model = LlamaForCausalLM(config)
    optimizer, draws = torch.optim.AdamW(model.parameters()), random_state.generator(seed)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
    for step in range(steps):
        # Short texts come first, since among many fillers it does not find out what a fact is.
        length = int(draws.integers(8, 33 if step < steps // 2 else 145))
        texts = [demo_text(length - 1, draws) for _ in range(32)]
        tokens = [[ids[word] for word in (START, *text, *(question for question, _ in asked))] for text, asked in texts]
        answers = torch.tensor([[ids[answer] for _, answer in asked] for _, asked in texts])
        logits = model(torch.tensor(tokens), logits_to_keep=FACTS_IN_A_TEXT).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), answers.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token=FILLERS[0]))  # any other word is a filler
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A", special_tokens=[(START, ids[START])])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=START).save_pretrained(folder)
    model.save_pretrained(folder)
    return float((logits.argmax(-1) == answers).float().mean())


if __name__ == "__main__":
    print(f"Accuracy on the last batch: {train_demo_model(Path(sys.argv[1])):.3f}")
