"""Train cursivetransformer for some CPU minutes on our training words of bigbank_3500, and save its checkpoint.

    python benchmarks/originals/handwriting_quality.py CHECKOUT OUT.pt [--minutes 30] [--batch-size 4]

It has the paper's settings but for the batch, of which 32 needs over 10 GB and allows some fifty updates in that time.
Its own split is replaced, so that `lightning-tasks validate` scores OUT.pt on words that it has not seen.
"""

import argparse
import importlib
import os
import sys
import time
import types
from pathlib import Path

import torch
from handwriting import PRESETS

from lightning_tasks.datamodules.handwriting.files import read_bank


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(options.checkout.resolve()))
    sys.modules["wandb"], os.environ["WANDB_API_KEY"] = types.ModuleType("wandb"), ""
    data, network = map(importlib.import_module, ("data", "model"))
    args = network.get_all_args(use_argparse=False)
    vars(args).update(PRESETS["paper"], device="cpu", dataset_name="bigbank_3500", train_size=10_000)
    torch.manual_seed(args.seed)

    held_out = set(read_bank(options.checkout / "data/bigbank_3500.json.zip").split(0.05)[1].texts)
    items = [i for i in data.load_and_parse_data(args.dataset_name) if i["metadata"]["asciiSequence"] not in held_out]
    combined = data.generate_word_combos(items, desired_num_combos=args.train_size, num_words=args.num_words)
    texts = [example["metadata"]["asciiSequence"] for example in combined]
    train = data.StrokeDataset([example["points"] for example in combined], texts, args, name="train")
    args.vocab_size, args.context_vocab_size = train.get_vocab_size(), train.get_char_vocab_size()
    args.block_size, args.context_block_size = train.get_stroke_seq_length(), train.get_text_seq_length()
    model, optimizer, scheduler, step, _ = network.get_checkpoint(args, sample_only=False)

    end = time.process_time() + 60 * options.minutes
    while time.process_time() < end:
        rows = [train[index] for index in torch.randint(len(train), (options.batch_size,)).tolist()]
        loss = model(*torch.utils.data.default_collate(rows))[1]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        step += 1
    network.save_checkpoint(model, options.out, optimizer, scheduler, step)
    print(f"{step} updates; the last loss, with padding, was {loss.item():.3f}")


if __name__ == "__main__":
    main()
