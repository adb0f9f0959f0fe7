import json
import math
import os
import random
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningModule

from benchmarks.short_runs.results import assert_identical
from lightning_tasks import InputError, ResumableLoader
from lightning_tasks.core import checks
from lightning_tasks.core.files import atomic_write
from lightning_tasks.runtime.hooks import task_hooks
from lightning_tasks.runtime.loader import Slot, evaluation_batches
from lightning_tasks.storage.arrays import writing_arrays
from lightning_tasks.storage.metrics_file import MetricsFile


@given(total=st.integers(1, 60), batch_size=st.integers(1, 9), world_size=st.integers(1, 5))
def test_evaluation_covers_each_item_once(total, batch_size, world_size):
    count = evaluation_batches(total, batch_size, world_size)
    slots = [Slot(0, index, rank, world_size) for index in range(count) for rank in range(world_size)]
    assert [item for slot in slots for item in slot.items(batch_size, total)] == list(range(total))


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 13

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), float(torch.rand(()))])


@given(epoch=st.integers(0, 3), served=st.integers(0, 4))
def test_a_loader_goes_on_from_its_state_and_leaves_the_global_stream_alone(epoch, served):
    def at_epoch():
        loader = ResumableLoader.from_dataset(Noisy(), 3)
        loader.set_epoch(epoch)
        return loader

    before, first, second = torch.get_rng_state(), at_epoch(), at_epoch()
    head = [batch for _, batch in zip(range(served), first, strict=False)]
    second.load_state_dict(first.state_dict())
    assert_identical([*head, *second], list(at_epoch()))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("batch", "samples"),
    [(torch.zeros(3, 2), 3), ([torch.zeros(5), 1], 5), ({"id": 1, "x": np.zeros(4)}, 4), ({"text": ["a", "b"]}, 2)],
)
def test_counting_samples(batch, samples):
    assert task_hooks(LightningModule()).count_samples(batch) == samples


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1e3", 1000), ("1.5H", 5400), ("11:30:00", 41400), ("1-00:00:01", 86401)]
)
def test_durations(text, seconds):
    assert checks.seconds("time_limit", text) == seconds


@pytest.mark.parametrize("text", ["", "0", "-5", "soon", "11:30"])
def test_bad_durations(text):
    with pytest.raises(InputError, match="time_limit"):
        checks.seconds("time_limit", text)


@given(values=st.lists(st.floats(), min_size=1, max_size=5), cut=st.integers(2, 8))
def test_the_metrics_file_is_strict_json_and_survives_a_torn_line(tmp_path_factory, values, cut):
    metrics = MetricsFile(tmp_path_factory.mktemp("metrics") / "metrics.jsonl")
    for value in [*values, 0.5]:
        metrics.append({"value": value})
    for line in metrics.path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)
    metrics.path.write_bytes(metrics.path.read_bytes()[:-cut])
    metrics.append({"value": 1.0})
    assert [line["value"] for line in metrics.read()] == [*(v if math.isfinite(v) else None for v in values), 1.0]


def test_cutting_back_keeps_what_validate_appended(tmp_path):
    metrics = MetricsFile(tmp_path / "metrics.jsonl")
    lines = [{"step": 1}, {"step": 2}, {"step": 2, "command": "validate"}]
    for line in lines:
        metrics.append(line)
    assert metrics.cut_back(1) == 1 and metrics.read() == lines[::2]


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4))
def test_arrays_written_in_batches_read_back_whole(tmp_path_factory, sizes):
    path, whole = tmp_path_factory.mktemp("arrays") / "a.npz", torch.arange(sum(sizes) * 6.0).view(-1, 2, 3)
    with writing_arrays(path) as append:
        for part in whole.split(sizes):
            append({"turned": part.mT})
    np.testing.assert_array_equal(np.load(path)["turned"], whole.mT)


def test_a_file_is_on_the_disk_before_it_takes_its_name_and_its_name_after(monkeypatch):
    """Otherwise a power cut could leave an empty last.ckpt."""
    path, synced = Path("last.ckpt"), []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    with atomic_write(path) as file:
        file.write(b"weights")
    assert synced == [(7, False), ("folder", True)]
