"""What is the same in all five workloads: options, errors, paths and the closing summary."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.short_runs.inputs import SAMPLE_FILES, WORKLOADS, own_tasks, write_bank, write_pictures
from benchmarks.short_runs.results import assert_identical, checkpoint_of
from lightning_tasks.datamodules.samples import SAMPLES
from lightning_tasks.storage.results import writing_result
from tests.handwriting.support import quick_handwriting
from tests.lorenz.support import quick_lorenz_on
from tests.memory.support import quick
from tests.support import quick_go
from tests.vision.support import folder_run

pytestmark = pytest.mark.slow


def short_run(workload):
    """Its arguments, and the user's file or folder that it reads."""
    if workload == "go":
        Path("rows.npz").write_bytes(SAMPLE_FILES[0].read_bytes())
        return quick_go(), Path("rows.npz")
    if workload == "memory":
        return quick(*own_tasks("mine")), Path("tasks/mine.jsonl")
    if workload == "vision":
        return folder_run("pictures"), write_pictures("pictures")
    if workload == "lorenz":
        rows = [",".join(str((time * site) % 7 / 3) for site in range(3, 11)) for time in range(60)]
        Path("series.csv").write_text("\n".join(rows))
        return quick_lorenz_on("series.csv", "--trainer.max_steps=3", "--data.time_column=false"), Path("series.csv")
    return quick_handwriting("--trainer.max_steps=2"), write_bank()


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    ("option", "pattern"),
    [
        ("--data.path=nowhere", r".*nowhere.*\. [A-Z].*\."),
        ("--data.batch_size=0", r"data\.batch_size: got 0; give 1 or more\."),
        ("--data.num_workers=-1", r"data\.num_workers: got -1; give 0 or more\."),
        ("--data.batchsize=2", r"data\.batchsize: unknown key\. Did you mean data\.batch_size\?"),
        ("--model.init_from=nowhere.ckpt", r".*nowhere\.ckpt: no such checkpoint file\. Check the path\."),
    ],
)
def test_the_same_mistake_gets_the_same_answer(command, workload, option, pattern):
    assert re.fullmatch(f"error: {pattern}\n", command("fit", f"--config={workload}.yaml", option, expect=2).err)
    assert not Path("runs").exists()


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.figures
def test_awkward_paths_and_workers_change_nothing_and_the_run_ends_alike(command, workload, monkeypatch):
    arguments, path = short_run(workload)
    printed = command("fit", *arguments, f"--data.path={path}", "--name=clean").out
    closing = printed[printed.index("Finished at step") :].splitlines()
    openings = list(dict.fromkeys(re.match(r"\s*([^\s/]+)", line)[1] for line in closing if "val_live" not in line))
    tables = ["Table:"] * (workload == "vision")
    assert openings == ["Finished", "train", "val", "Metrics:", "Checkpoint:", *tables, "Figure:", "Next:"]

    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("мои данные: 猫").mkdir()
    moved = path.rename(Path("мои данные: 猫", path.stem + path.suffix.upper()))
    folder = "--trainer.default_root_dir=~/опыт [1]"
    command("fit", *arguments, f"--data.path=~/{moved}", folder, "--data.num_workers=1")
    assert_identical(checkpoint_of("опыт [1]")["state_dict"], checkpoint_of("runs/clean")["state_dict"])
    assert "finished" in command("report", "~/опыт [1]", "--out=~/отчёт 1.HTML").out
    assert "data:image/png" in Path("отчёт 1.HTML").read_text()


@pytest.mark.parametrize(
    ("workload", "name"),
    [("go", "scores.npz"), ("memory", "answers.jsonl"), ("vision", "labels.csv"), ("handwriting", "page.json")],
)
def test_a_result_among_the_data_is_no_data(command, workload, name):
    arguments, path = short_run(workload)
    if path.parent == Path() and path.is_file():
        Path("data").mkdir()
        path = path.rename("data" / path)
    folder = path if path.is_dir() else path.parent
    before = command("fit", *arguments, f"--data.path={folder}", "--name=a").out
    for contents in ("first", "second"):  # so that there are earlier results too
        for result in (folder / name, min(filter(Path.is_dir, folder.iterdir()), default=folder) / "report.png"):
            with writing_result(result) as staged:
                staged.write_text(contents)
    after = command("fit", *arguments, f"--data.path={folder}", "--name=b").out
    assert re.search("Data: .*", after)[0] == re.search("Data: .*", before)[0]
    assert "has changed" not in command("validate", "--from=runs/a").err


@pytest.mark.parametrize("workload", ["go", "memory", "vision", "handwriting"])
def test_data_that_was_trained_on_is_no_test_data_afterwards(command, workload):
    arguments, path = short_run(workload)
    command("fit", *arguments, f"--data.path={path}", "--name=a")
    copy = Path("copy", path.name)
    copy.parent.mkdir()
    (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)
    assert "made its split" in command("validate", "--from=runs/a", "--data.val_fraction=0.8", expect=2).err
    for key in ("test_path", "path"):
        assert "too good" in command("test", "--from=runs/a", f"--data.{key}={copy}", expect=2).err


@pytest.mark.parametrize("workload", ["go", "memory"])
def test_a_part_of_the_training_data_is_tested_only_if_the_run_kept_it_apart(command, workload):
    Path("rows").mkdir()
    for name, file in zip("ab", SAMPLE_FILES, strict=False):
        shutil.copy(file, f"rows/{name}.npz")
    Path("texts").mkdir()
    for name in ("train", "val", "test"):
        shutil.copy(SAMPLES / f"memory/{name}.txt", "texts")
    go = [*quick_go(), "--data.path=rows"], "--data.test_path=rows/b.npz"
    memory = (
        quick("--data.generated=needles", "--data.path=texts", "--model.language_model=demo"),
        "--data.test_path=texts/test.txt",
    )
    arguments, part = go if workload == "go" else memory
    command("fit", *arguments, "--name=all", "--fresh")
    assert " data too" in command("test", "--from=runs/all", part, expect=2).err
    command("fit", *arguments, part, "--name=apart", "--fresh")
    command("test", "--from=runs/apart")


def test_a_surrogate_is_not_scored_on_a_stretch_of_its_training_series(command):
    series = np.random.default_rng(0).normal(size=(60, 8))
    np.save("series.npy", series), np.save("start.npy", series[:20])
    command("fit", *quick_lorenz_on("series.npy", "--trainer.max_steps=3"), "--name=a")
    for words in (["test"], ["lorenz", "forecast"]):
        refusal = command(*words, "--from=runs/a", "--data.test_path=start.npy", expect=2).err
        assert "is training data too" in refusal


def test_a_rate_beside_stages_is_used_or_refused(command):
    arguments, stages = short_run("handwriting")[0], "[{epochs: 1, lr: 0.01}]"
    command("fit", *arguments, "--model.lr=0.002", f"--stages={stages}", "--name=a")
    assert checkpoint_of("runs/a")["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(0.002)
    Path("both.yaml").write_text(f"model: {{init_args: {{lr: 0.0123}}}}\nstages: {stages}")
    assert "has no effect" in command("fit", "--config=handwriting.yaml", "--config=both.yaml", expect=2).err
