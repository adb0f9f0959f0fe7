"""Run folders that are made up, since a report reads only their files."""

import json
from pathlib import Path

import torch
import yaml


def write_run(path, losses=(3.0, 1.0, 2.0), best_step=20, outcome="finished", names=("top1",), **settings):
    """A training line and a validation line at every tenth step."""
    folder = Path(path)
    (folder / "checkpoints").mkdir(parents=True)
    lines = []
    for number, loss in enumerate(losses, start=1):
        axes = {"step": 10 * number, "epoch": number - 1, "samples": 640 * number, "seconds": 1.5 * number}
        lines += [axes | {"train/loss": loss and loss / 2}, axes | {"val/loss": loss, f"val/{names[0]}": number / 10}]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "provenance.json").write_text(json.dumps({"outcome": outcome, "headline_metrics": names}))
    config = {"model": {"class_path": "mine.Task", "init_args": {"lr": 0.1}}, "ema": None}
    config |= {"checkpoint": {"monitor": "val/loss", "mode": "min"}} | settings
    (folder / "config.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), encoding="utf-8")
    if best_step is not None:
        torch.save({"epoch": 1, "global_step": best_step}, folder / "checkpoints/best.ckpt")
    return folder


def model(**arguments):
    return {"class_path": "mine.Task", "init_args": arguments}


def write_lines(path, lines, **settings):
    """A run with just these values, a line for each step from 1 on."""
    folder = write_run(path, best_step=None, **settings)
    axes = [{"step": step, "epoch": 0, "samples": 8 * step, "seconds": step / 4} for step in range(1, len(lines) + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(a | b) + "\n" for a, b in zip(axes, lines, strict=True)))
    return folder
