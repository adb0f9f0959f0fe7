"""The tiny Llama that has learned the demonstration's language.

``python -m lightning_tasks.memory.demo FOLDER`` trains that model anew.
"""

import sys
from pathlib import Path

import torch

from lightning_tasks.datamodules.memory.generated import FACTS_IN_A_TEXT, FILLERS, START, VOCABULARY, demo_text
from lightning_tasks.runtime import random_state

DEMO_MODEL = Path(__file__).parent / "demo_model"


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
        # Short texts come first, since among many filler words it does not find out what a fact is.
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
