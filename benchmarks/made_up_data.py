"""Inputs of the real ones' size and cost, for timing without a download."""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from lightning_tasks.datamodules.go import arrays
from lightning_tasks.datamodules.samples import SAMPLES


def make_photos(root: Path, count: int = 256, height: int = 375, width: int = 500) -> None:
    """Noise with a photograph's spectrum, which compresses to about the size of ImageNet's files."""
    random = np.random.default_rng(0)
    frequencies = np.hypot(*np.meshgrid(np.fft.rfftfreq(width), np.fft.fftfreq(height)))
    amplitudes = np.divide(1, frequencies**1.1, out=np.zeros_like(frequencies), where=frequencies > 0)
    to_rgb = np.array([(48, 48, 48), (16, 0, -16), (0, 16, 0)])
    for index in range(count):
        fields = np.fft.irfft2(amplitudes * np.fft.rfft2(random.normal(size=(3, height, width))), (height, width))
        pixels = 120 + (fields / fields.std()).transpose(1, 2, 0) @ to_rgb
        (folder := root / str(index % 8)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg", quality=93)


def make_go_rows(path: Path, edge: int = 19) -> None:
    """A file of the built-in 9x9 games in larger tensors, as KataGo writes small boards. The work is a full board's."""
    with np.load(min((SAMPLES / "go").glob("*.npz"))) as file:
        rows = dict(file)
    small = rows[arrays.BOARD_TARGETS].shape[-1]

    def widened(points: np.ndarray) -> np.ndarray:
        boards = points[..., : small**2].reshape(*points.shape[:2], small, small)
        return np.pad(boards, [(0, 0), (0, 0), *[(0, edge - small)] * 2]).reshape(*points.shape[:2], -1)

    rows[arrays.PLANES] = np.packbits(widened(np.unpackbits(rows[arrays.PLANES], axis=2)), axis=2)
    for name in rows.keys() & {arrays.POLICY_TARGETS, arrays.Q_TARGETS}:
        rows[name] = np.concatenate([widened(rows[name]), rows[name][..., -1:]], axis=2)
    rows[arrays.BOARD_TARGETS] = np.pad(rows[arrays.BOARD_TARGETS], [(0, 0), (0, 0), *[(0, edge - small)] * 2])
    rows[arrays.SCORE_TARGETS] = np.pad(rows[arrays.SCORE_TARGETS], [(0, 0), (edge**2 - small**2,) * 2])
    np.savez_compressed(path, **rows)


def make_language_model(folder: Path) -> None:
    """Random weights in the shape of SmolLM2-135M's layers, with the demonstration model's few words."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from lightning_tasks.memory.demo import DEMO_MODEL

    shutil.copytree(DEMO_MODEL, folder)
    shape = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "head_dim": 64}
    config = LlamaConfig.from_pretrained(folder, **shape, num_attention_heads=9, num_key_value_heads=3)
    LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
