"""Following a shuffler, seen through which rows reach a module."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule

from lightning_tasks import InputError
from lightning_tasks.callbacks import SafeCheckpoint
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go.arrays import GLOBAL_TARGETS, GLOBALS
from lightning_tasks.datamodules.go.rows import IS_PADDING
from lightning_tasks.runtime import ranks, waiting
from tests.datamodules.support import ROW_NUMBER, blank_rows
from tests.processes import Job
from tests.support import quiet_trainer, save_rows


def write_shuffle(folder, first, counts, val_counts=(), end=None):
    """Rows numbered from ``first``, training before validation. It replaces what the folder held."""
    folder = Path(folder)
    shutil.rmtree(folder, ignore_errors=True)
    for part, sizes in (("train", counts), ("val", val_counts)):
        for index, count in enumerate(sizes):
            arrays = blank_rows(4, count)
            arrays[GLOBAL_TARGETS][:, ROW_NUMBER] = arrays[GLOBALS][:, 0] = np.arange(first, first + count)
            save_rows(folder / part / f"data{index}.npz", arrays)
            first += count
    (folder / "train.json").write_text(json.dumps({"range": [0, first if end is None else end]}))


class Sees(LightningModule):
    """``events`` maps a step to what happens after it."""

    def __init__(self, events=None):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.zeros(())), events or {}
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.trained += batch[GLOBAL_TARGETS][:, ROW_NUMBER].int().tolist()
        return self.weight * 1

    def on_train_batch_end(self, *_):
        self.events.get(self.global_step, lambda: None)()

    def on_validation_start(self):
        self.validated.append([])

    def validation_step(self, batch, batch_idx):
        self.validated[-1] += [] if batch.get(IS_PADDING) else batch[GLOBAL_TARGETS][:, ROW_NUMBER].int().tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1)


def follow(path="data", events=None, run=None, trainer=None, time_limit=None, **settings):
    """Epochs of three batches of four rows, unless the settings say otherwise."""
    data = GoDataModule(
        path, **{"live": True, "batch_size": 4, "samples_per_epoch": 12, "poll_seconds": 0.01} | settings
    )
    module, options, start = Sees(events), {"max_epochs": 4} | (trainer or {}), None
    if run is not None:
        checkpoint = SafeCheckpoint(run, monitor=None, time_limit=time_limit)
        options, start = options | {"callbacks": [checkpoint], "enable_checkpointing": True}, checkpoint.resume_path()
    quiet_trainer(**options).fit(module, data, ckpt_path=start)
    return module


def test_epochs_are_exact_and_a_pass_has_each_row_once_whatever_the_files_sizes():
    write_shuffle("data", 0, [3, 1, 17, 3])
    trained = follow().trained
    assert len(trained) == 48 and sorted(trained[:24]) == sorted(trained[24:]) == list(range(24))
    assert trained[:24] != trained[24:]


def relink(target):
    Path("next").symlink_to(target)
    Path("next").replace("data")


@pytest.mark.parametrize("layout", ["same path", "link", "dated folders"])
@pytest.mark.parametrize(("sub_epochs", "rows_of_the_first"), [(1, 12), (3, 4)])
def test_a_new_shuffle_is_taken_up_at_the_next_sub_epoch(layout, sub_epochs, rows_of_the_first):
    def publish(first):
        folder = {"same path": "data", "link": f"shuffle-{first}", "dated folders": f"data/{first}"}[layout]
        write_shuffle(folder, first, [50], [2])
        os.utime(folder, (first, first))
        if layout == "link":
            relink(folder)
        elif layout == "dated folders":
            write_shuffle("data/unfinished.tmp", 900, [50])

    publish(100)
    module = follow(events={1: lambda: publish(200)}, sub_epochs=sub_epochs, no_repeat_files=True)
    assert [row // 100 for row in module.trained] == [1] * rows_of_the_first + [2] * (48 - rows_of_the_first)
    assert module.validated[-1] == [250, 251]


def test_a_shuffle_may_vanish_in_the_middle_of_an_epoch(capsys):
    def replace():
        write_shuffle("data/new", 100, [50])
        shutil.rmtree("data/old")

    write_shuffle("data/old", 0, [4] * 9, [3])
    trained = follow(events={1: replace}, samples_per_epoch=36, trainer={"max_epochs": 1}).trained
    assert len(set(trained)) == 36 and min(trained[8:]) >= 100
    assert "has been deleted" in capsys.readouterr().err


def test_without_repeats_a_restart_goes_on_and_then_stops_until_the_contents_change(capsys):
    write_shuffle("data", 0, [10, 10, 10])
    options = {"run": "run", "no_repeat_files": True, "quit_if_no_data": True}
    trained = follow(trainer={"max_epochs": 1}, **options).trained + follow(**options).trained
    assert len(set(trained)) == len(trained) == 24
    assert follow(**options).trained == []
    assert "12 rows are needed without repeating a file, and data has 6 unused ones" in capsys.readouterr().out
    write_shuffle("data", 100, [30])
    assert min(trained := follow(**options).trained) >= 100 and len(trained) == 24


def test_an_epoch_longer_than_the_shuffle_without_repeats_says_what_to_change(capsys):
    write_shuffle("data", 0, [8])
    assert follow(no_repeat_files=True, quit_if_no_data=True).trained == []
    assert "shorten the epoch" in capsys.readouterr().out


def test_the_train_bucket(capsys):
    def epochs_after(end):
        write_shuffle("data", end, [50], end=end)
        rules = {"bucket_per_new_row": 2, "bucket_size": 40, "stop_when_bucket_limited": True}
        return len(follow(run="run", trainer={"max_epochs": -1}, **rules).trained) / 12

    # One epoch is free; then 2 x 13 rows; 2 + 2 x 4; capped at 40; a window that went back; 4 + 2 x 4 from there.
    assert [epochs_after(end) for end in (1000, 1013, 1017, 2000, 500, 504)] == [1, 2, 0, 3, 0, 1]
    assert "the train bucket holds 2 rows, and an epoch takes 12" in capsys.readouterr().out


def after_three_pauses(monkeypatch, *shuffle):
    pauses = iter([lambda: None, lambda: None, lambda: write_shuffle(*shuffle)])
    monkeypatch.setattr(waiting, "pause_together", lambda *_: next(pauses)())


def test_stale_data_is_waited_out(capsys, monkeypatch):
    write_shuffle("data/old", 0, [50])
    os.utime("data/old", (0, 0))
    after_three_pauses(monkeypatch, "data/new", 100, [50])
    trained = follow(max_samples_since_reload=30).trained
    assert [row // 100 for row in trained] == [0] * 24 + [1] * 24
    assert capsys.readouterr().out.count("Waiting: 24 samples have been trained on this shuffle") == 1


def test_the_first_shuffle_is_waited_for(capsys, monkeypatch):
    Path("base").mkdir()
    after_three_pauses(monkeypatch, "base/shuffleddata/current", 0, [50])
    assert len(follow("base/shuffleddata/current").trained) == 48
    assert "Waiting: base/shuffleddata/current holds no finished shuffle yet" in capsys.readouterr().out


def test_a_limit_on_samples_is_checked_at_each_epochs_start():
    write_shuffle("data", 0, [50])
    assert len(follow(max_training_samples=13).trained) == 24


def test_validation_limits():
    write_shuffle("data", 0, [50], [5, 5, 5])
    assert follow().validated == [list(range(50, 65))] * 4
    assert follow(val_max_rows=7).validated == [list(range(50, 57))] * 4
    randomized = follow(val_max_rows=5, randomize_val=True).validated
    assert {len(rows) for rows in randomized} == {5} and len({rows[0] for rows in randomized}) > 1


@pytest.mark.parametrize("rules", [{}, {"no_repeat_files": True, "sub_epochs": 2, "samples_per_epoch": 16}])
def test_a_resume_from_every_step_sees_the_same_rows(rules):
    write_shuffle("data", 0, [7, 2, 9] + [30] * 2 * bool(rules), [3])
    steps = [follow(run="run", trainer={"max_steps": step, "max_epochs": -1}, **rules).trained for step in range(1, 13)]
    assert [row for step in steps for row in step] == follow(**rules).trained[:48]


def test_a_bad_file_is_named_and_skipped_and_only_bad_ones_are_an_error(capsys):
    def spoil(index):
        arrays = dict(np.load(f"data/train/data{index}.npz"))
        arrays[GLOBALS][1, 1] = np.nan
        save_rows(f"data/train/data{index}.npz", arrays)

    write_shuffle("data", 0, [10, 10, 10])
    spoil(0)
    Path("data/train/data1.npz").write_bytes(b"PK cut")
    assert set(follow().trained) == set(range(20, 30))
    warnings = capsys.readouterr().err
    assert warnings.count("data0.npz: row 1") == warnings.count("data1.npz: cut short") == 1
    spoil(2)
    with pytest.raises(InputError, match="none of its training files"):
        follow()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "dta"}, "dta does not exist"),
        ({"path": "shufleddata/current"}, "current does not exist"),
        ({"path": "raw"}, "holds raw rows, not a shuffle"),
        ({"path": "no-range"}, "train.json: lacks its range"),
        ({"pos_len": 19}, "pos_len: is 19, but"),
        ({"batch_size": 99}, "batch_size: 99 is more than the 50"),
        ({"live": False, "no_repeat_files": True}, "no_repeat_files: applies only"),
    ],
)
def test_what_would_be_waited_for_in_vain_is_an_error(settings, message):
    for folder in ("data", "no-range"):
        write_shuffle(folder, 0, [50])
    Path("no-range/train.json").write_text("{}")
    save_rows("raw/net/tdata/a.npz", blank_rows(4))
    with pytest.raises(InputError, match=message):
        follow(**settings)


def test_the_time_limit_ends_a_wait():
    write_shuffle("data", 0, [50])
    with pytest.raises(SystemExit) as stop:
        follow(run="run", time_limit=1, bucket_per_new_row=1)
    assert stop.value.code == 0 and torch.load("run/last.ckpt", weights_only=True)["global_step"] >= 1


TWO_RANKS = {"devices": 2, "strategy": "ddp"}


def share_rows_and_stop_together():
    rules = {"batch_size": 2, "no_repeat_files": True, "quit_if_no_data": True}
    module = follow(trainer=TWO_RANKS, **rules)
    trained, validated = ranks.gather(module.trained), ranks.gather(module.validated[-1])
    assert len(trained[0]) == len(trained[1]) == 12 and len({*trained[0], *trained[1]}) == 24
    assert sorted(validated[0] + validated[1]) == list(range(27, 33))
    assert (
        len(follow(trainer=TWO_RANKS, batch_size=2, bucket_per_new_row=1, stop_when_bucket_limited=True).trained) == 6
    )


@pytest.mark.slow
def test_two_ranks_share_the_rows_and_stop_together():
    write_shuffle("data", 0, [3, 1, 23], [5, 1])
    Job(share_rows_and_stop_together, ranks=2).finish()


def wait_for_the_bucket():
    follow(run="run", trainer=TWO_RANKS, batch_size=2, bucket_per_new_row=1)


@pytest.mark.slow
def test_a_signal_to_one_waiting_rank_ends_both_with_nothing_lost():
    write_shuffle("data", 0, [50])
    job = Job(wait_for_the_bucket, ranks=2)
    job.wait_until(lambda: "Waiting: the train bucket" in job.output)
    job.signal(signal.SIGTERM, rank=1)
    job.finish(expect=143)
    assert torch.load("run/last.ckpt", weights_only=True)["global_step"] == 3
