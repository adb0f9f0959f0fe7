import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.short_runs.inputs import SAMPLE_FILES
from lightning_tasks.cli.main import main
from lightning_tasks.datamodules.go import shuffler
from lightning_tasks.datamodules.go.arrays import GLOBAL_TARGETS, METADATA, Q_TARGETS
from lightning_tasks.datamodules.go.window import ListedFile, WindowRule
from tests.datamodules.support import ROW_NUMBER, blank_rows, numbered_files
from tests.support import DATA, sample_rows, save_rows

WINDOW_CASES = json.loads((DATA / "go/window-cases.json").read_text())
EVERYTHING = ["--min-rows=1", "--expand-window-per-row=2"]


def rows_in(folder):
    files = [dict(np.load(path)) for path in sorted(Path(folder).glob("*.npz"))]
    return {name: np.concatenate([file[name] for file in files]) for name in files[0]}


def numbers_in(folder):
    return rows_in(folder)[GLOBAL_TARGETS][:, ROW_NUMBER].astype(int).tolist()


def dated(paths):
    for age, path in enumerate(paths):
        os.utime(path, (1000 + 60 * age,) * 2)
    return paths


@pytest.mark.parametrize("case", WINDOW_CASES)
def test_the_window_is_katagos(case):
    files = [ListedFile(Path(f["dir"], "tdata", f["name"]), f["mtime"], f["rows"]) for f in case["files"]]
    rule = WindowRule(**{name.replace("-", "_"): value for name, value in case["options"].items()})
    window = rule.choose(sorted(files, key=lambda file: file.mtime))
    actual = {
        "total_rows": window.total_rows,
        "usable_rows": window.usable_rows,
        "desired_rows": window.desired_rows,
        "window_files": sorted(file.path.name for file in window.files),
        "range_head": [window.start, window.end],
        "window_files_with_hash_below_0.8": sorted(file.path.name for file in window.files if file.name_hash < 0.8),
    }
    assert actual == {key: value for key, value in case["expected"].items() if key != "range_seed"}


@pytest.mark.slow
@given(
    counts=st.lists(st.integers(1, 30), min_size=1, max_size=5),
    file_rows=st.integers(3, 60),
    files_per_bucket=st.integers(1, 3),
    group_rows=st.integers(1, 60),
    keep=st.none() | st.integers(1, 60),
    threads=st.integers(1, 3),
)
def test_no_row_is_lost_repeated_or_mixed_up(
    tmp_path_factory, counts, file_rows, files_per_bucket, group_rows, keep, threads
):
    base = tmp_path_factory.mktemp("shuffle")
    numbered_files(base / "in", counts)
    options = [f"--approx-rows-per-out-file={file_rows}", f"--approx-rows-per-bucket={file_rows * files_per_bucket}"]
    options += [
        f"--worker-group-size={group_rows}",
        f"--keep-target-rows={keep or 'All'}",
        f"--num-processes={threads}",
    ]
    assert main(["go", "shuffle", str(base / "in"), f"--out-dir={base / 'out'}", *EVERYTHING, *options]) == 0
    before, after, numbers = rows_in(base / "in"), rows_in(base / "out"), numbers_in(base / "out")
    assert len(set(numbers)) == len(numbers) == min(keep or 999, sum(counts))
    for name, array in before.items():
        np.testing.assert_array_equal(after[name][:, :64] if name == GLOBAL_TARGETS else after[name], array[numbers])
    assert sorted(path.name for path in base.iterdir()) == ["in", "out", "out.json"]


def test_the_order_is_random_and_depends_on_the_seed_alone(command):
    numbered_files("in", [300] * 4)
    options = [*EVERYTHING, "--approx-rows-per-out-file=400", "--worker-group-size=300"]
    for name, more in {"a": ["--num-processes=1"], "b": ["--num-processes=3"], "c": ["--seed=1"]}.items():
        command("go", "shuffle", "in", f"--out-dir={name}", *options, *more)
    numbers = numbers_in("a")
    assert numbers == numbers_in("b") != numbers_in("c")
    # Four standard errors: a row's place says nothing of where it came from, nor of its neighbour.
    assert (
        abs(np.corrcoef(numbers, range(1200))[0, 1]) < 0.12 and abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 0.12
    )


def test_katagos_own_command_line_gives_the_layout_of_v117(command):
    oldest, *_ = dated(numbered_files("selfplay/net/tdata", [40, 50, 60]))
    line = "selfplay -expand-window-per-row 0 -taper-window-exponent 0.65 -out-dir x.tmp/train -out-tmp-dir scratch "
    line += "-approx-rows-per-out-file 70000 -num-processes 2 -batch-size 32 -min-rows 1e2 -output-npz"
    command("go", "shuffle", *line.split())
    assert sorted(numbers_in("x.tmp/train")) == list(range(40, 150)) and oldest.exists()
    assert json.loads(Path("x.tmp/train.json").read_text()) == {"range": [40, 150]}
    assert json.loads(Path("x.tmp/train/data0_0.json").read_text()) == {"num_rows": 110}
    ours, katagos = rows_in("x.tmp/train"), rows_in(DATA / "go/shuffled-v1.17/train")
    assert {k: (a.dtype, a.shape[1:]) for k, a in ours.items()} == {
        k: (a.dtype, a.shape[1:]) for k, a in katagos.items()
    }
    assert not list(Path("scratch").iterdir())


def test_both_shufflers_output_can_be_shuffled_again(command):
    folders = [DATA / "go/shuffled-2024", DATA / "go/shuffled-v1.17"]
    assert (
        "Wrote 5,424 rows" in command("go", "shuffle", *folders, "--out-dir=out", *EVERYTHING, "--exclude-qvalues").out
    )
    assert Q_TARGETS not in rows_in("out")


def test_a_split_by_game_works_with_few_files(command):
    options = [SAMPLE_FILES[0], *EVERYTHING]
    empty = command("go", "shuffle", *options, "--out-dir=none", "--only-include-md5-path-prop-lbound=0.999999")
    assert "--val-fraction" in empty.err and not list(Path("none").iterdir())
    command("go", "shuffle", *options, "--out-dir=out", "--val-fraction=0.3")
    train, val = ({*map(tuple, rows_in(f"out/{part}")[GLOBAL_TARGETS][:, 41:47])} for part in ("train", "val"))
    assert train and val and not train & val
    assert Path("out/train.json").read_text() == Path("out/val.json").read_text()


def test_a_damaged_file_is_named_and_skipped(command):
    numbered_files("in", [10, 20])
    whole = SAMPLE_FILES[0].read_bytes()
    Path("in/cut.npz").write_bytes(whole[:9000])
    Path("in/flipped.npz").write_bytes(whole[:20000] + bytes(50) + whole[20050:])
    warnings = command("go", "shuffle", "in", "--out-dir=out", *EVERYTHING).err
    assert "cut.npz" in warnings and "flipped.npz" in warnings
    assert sorted(numbers_in("out")) == list(range(30))


def test_too_few_rows_are_said_to_be_so(command):
    Path("in").mkdir()
    assert "there are 0 rows, and --min-rows is 250,000" in command("go", "shuffle", "in", "--out-dir=out").err
    assert not Path("out").exists() and not Path("out.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mixed --out-dir=out", "b.npz has 19x19|b.npz: has 19x19"),
        ("nowhere --out-dir=out", "nowhere does not exist"),
        ("mixed/a.npz --out-dir=mixed", "is not empty"),
        ("mixed/a.npz --out-dir=out --include-meta", "lacks metadataInputNC"),
        ("mixed/a.npz --out-dir=out --min-row=3", "Did you mean --min-rows"),
        ("mixed/a.npz --out-dir=out --max-rows=1.5", "--max-rows"),
        ("mixed/a.npz", "--out-dir"),
    ],
)
def test_bad_input_writes_nothing(command, arguments, message):
    save_rows("mixed/a.npz", sample_rows())
    save_rows("mixed/b.npz", blank_rows(19))
    error = command("go", "shuffle", *arguments.split(), *EVERYTHING, expect=2).err
    assert any(part in error for part in message.split("|"))
    assert [path.name for path in Path().iterdir()] == ["mixed"]


def test_an_interrupted_shuffle_shows_nothing_and_can_be_run_again(command, monkeypatch):
    def interrupted(path, arrays):
        assert not Path("out").exists()
        raise KeyboardInterrupt

    numbered_files("in", [10])
    with monkeypatch.context() as patch:
        patch.setattr(shuffler, "write_rows", interrupted)
        command("go", "shuffle", "in", "--out-dir=out", *EVERYTHING, expect=130)
    assert not Path("out").exists()
    save_rows(".out.shuffling.tmp/out/data9_0.npz", sample_rows())  # as a kill would have left it
    users = save_rows("out.tmp/mine.npz", sample_rows())
    command("go", "shuffle", "in", "--out-dir=out", *EVERYTHING)
    assert len(numbers_in("out")) == 10 and users.exists()


def test_excludes_summaries_times_and_metadata(command):
    paths = dated(numbered_files("in", [1, 2, 4, 8]))
    Path("list.txt").write_text("elsewhere/000.npz\r\n\r\n", encoding="utf-16")
    summary = {str(Path("in").absolute()): {"filename_mtime_num_rowss": [["001.npz", 5.0, 2]]}}
    Path("summary.json").write_text(json.dumps(summary))
    options = ["--exclude=list.txt", "--exclude-basename", "--summary-file=summary.json"]
    command(
        "go",
        "shuffle",
        "in",
        "--out-dir=a",
        *EVERYTHING,
        *options,
        "--skip-mtime-range-start=0",
        "--skip-mtime-range-end=9",
    )
    assert sorted(numbers_in("a")) == list(range(3, 15))
    save_rows(paths[0], dict(np.load(paths[0])) | {METADATA: np.ones((1, 192), np.float32)})
    command("go", "shuffle", paths[0], "--out-dir=b", *EVERYTHING, "--include-meta")
    assert rows_in("b")[METADATA].all()


def test_files_copied_without_their_times(command):
    old, new = numbered_files("in", [10, 10])
    moved = [Path("in/net-s100-d5/tdata/z.npz"), Path("in/net-s2000-d9/tdata/a.npz")]
    for source, target in zip((old, new), moved, strict=True):
        target.parent.mkdir(parents=True)
        shutil.move(source, target)
    dated(moved[::-1])
    options = ["in", "--min-rows=10", "--max-rows=10"]
    assert "--order name" in command("go", "shuffle", *options, "--out-dir=by-time").err
    assert command("go", "shuffle", *options, "--out-dir=by-name", "--order=name").err == ""
    assert sorted(numbers_in("by-name")) == list(range(10, 20))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_window(command):
    peaks = []
    for files in (4, 40):
        numbered_files(str(files), [300] * files)
        sizes = ["--approx-rows-per-out-file=600", "--worker-group-size=600", "--num-processes=1"]
        tracemalloc.start()
        command("go", "shuffle", files, f"--out-dir=out-{files}", *EVERYTHING, *sizes)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.25 * peaks[0]


def test_a_dry_run(command):
    out = command("go", "shuffle", "--dry-run-print-resource-cost=1e6", "--keep-target-rows=7e5").out
    assert "window of 1,000,000 rows, of which 700,000 are kept, in about 10 files" in out
