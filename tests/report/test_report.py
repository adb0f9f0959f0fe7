"""What a report says of runs, in each of its forms."""

import csv
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from PIL import Image

import lightning_tasks as lt
from benchmarks.short_runs.inputs import QUICK_LORENZ
from benchmarks.short_runs.results import checkpoint_of
from lightning_tasks.reports import comparison, findings, snapshot
from lightning_tasks.reports.columns import as_columns, kept_rows
from lightning_tasks.reports.series import differing_settings
from lightning_tasks.storage.spreadsheet import as_text_cell
from tests.lorenz.support import quick_lorenz
from tests.processes import start_command
from tests.report.support import model, write_lines, write_run
from tests.support import DATA

pytestmark = pytest.mark.slow


def table(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_row_has_the_best_checkpoints_figures_and_the_settings_that_differ(command):
    write_run("runs/a")
    write_run("runs/b", (5.0, 4.0, None), best_step=None, model=model(lr=0.3), ema={"decay": 0.9})
    printed = command("report", "runs", "--out=table.CSV").out
    first, second = table("table.CSV")
    assert first == {
        "run": "a",
        "folder": "runs/a",
        "workload": "Task",
        "status": "finished",
        "step": "30",
        "epoch": "2",
        "samples": "1920",
        "seconds": "4.5",
        "best_step": "20",
        "best_stage": "",
        "tested_step": "",
        "ema": "off",
        "model.lr": "0.1",
        "val/loss": "1.0",
        "val/top1": "0.2",
        "train/loss": "0.5",
    }
    assert [second[key] for key in ("best_step", "ema", "model.lr", "val/loss", "val/top1")] == [
        "",
        "on",
        "0.3",
        "",
        "0.3",
    ]
    assert printed.splitlines()[1].split() == ["a", "1", "0.2", "Task", "finished", "30", "1,920", "00:04", "20"]


def test_the_best_figures_are_those_that_validating_the_run_gives():
    """The first stage's loss is of another kind, so the lowest line need not be the best."""
    run = lt.fit("lorenz.yaml", QUICK_LORENZ)
    assert run.best["step"] == checkpoint_of(run.path, "best")["global_step"]
    assert run.best["val/loss"] > min(line["val/loss"] for line in run.metrics if "val/loss" in line)
    assert lt.validate(run)["val/loss"] == pytest.approx(run.best["val/loss"])
    tested = lt.test(run, {"data.rollout": 1})["test/loss"]
    assert lt.report(run).rows[0]["test/loss"] == tested != run.best["val/loss"]
    assert lt.predict(run, out="forecasts.npz") == Path("forecasts.npz").absolute()


@pytest.mark.parametrize("step", [0, 255, 256, 70_000, 2**33])
def test_the_best_step_is_read_at_any_size(step):
    assert lt.report(write_run("a", best_step=step)).rows[0]["best_step"] == step


def test_a_run_that_is_going_on_is_read_and_then_seen_to_have_been_killed(command):
    job, run = start_command("fit", *quick_lorenz("--name=a", "--trainer.max_epochs=1000000")), lt.Run("runs/a")
    job.wait_until(lambda: len(run.metrics) > 4)
    command("report", "runs/a")
    row = lt.report(run).rows[0]
    job.wait_until(lambda: run.latest["step"] > row["step"])
    job.kill()
    assert (row["status"], run.status) == ("running", "killed") and row["val/loss"] > 0
    assert "<td>running</td>" in Path("report.html").read_text()


class Ends(Callback):
    def __init__(self, how):
        self.how = how

    def on_train_batch_start(self, *_):
        self.how()


def test_the_status_says_how_a_run_ended():
    run = lt.Run("runs/a")
    with pytest.raises(KeyboardInterrupt):
        lt.fit("lorenz.yaml", QUICK_LORENZ, name="a", callbacks=[Ends(lambda: os.kill(os.getpid(), signal.SIGINT))])
    assert run.status == "stopped"
    with pytest.raises(ZeroDivisionError):
        lt.fit("lorenz.yaml", QUICK_LORENZ, name="a", callbacks=[Ends(lambda: 1 / 0)])
    assert run.status == "failed" and repr(lt.report(run)).endswith("a: division by zero")
    assert lt.fit("lorenz.yaml", QUICK_LORENZ | {"time_limit": 1e-6}, name="a").status == "stopped"
    assert lt.fit("lorenz.yaml", QUICK_LORENZ, name="a").status == "finished"


def test_only_like_is_ranked_with_like_and_the_rate_is_the_one_in_use():
    runs = [
        lt.fit("lorenz.yaml", QUICK_LORENZ | {"trainer.max_epochs": 1}, name="early"),
        lt.fit("lorenz.yaml", QUICK_LORENZ),
    ]
    report = lt.report(runs, metrics="loss, mse_lead_1")
    assert [row["best_stage"] for row in report.rows] == [1, 2]
    assert "<strong>" not in report._repr_html_()
    staged = [write_run(f"rate {rate}", stages=[{"epochs": 1, "lr": [rate, 0]}]) for rate in (0.5, 2)]
    assert [row["model.lr"] for row in lt.report(staged).rows] == [0.5, 2]
    on_data = [write_run(name, data={"path": path}) for name, path in zip("abc", "xxy", strict=True)]
    assert lt.report(on_data)._repr_html_().count("<strong>") == 2


def test_a_run_of_format_1_is_reported():
    row = lt.report(DATA / "format-1", "old.html").rows[0]
    assert row["best_step"] == checkpoint_of(DATA / "format-1", "best")["global_step"]
    assert row["status"] == "not recorded" and row["val/p0loss"] > 0


def test_damaged_parts_of_a_run_cost_only_themselves(command):
    run = write_run("a")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": "x"}\n[1]\n{"step": 40, "epo')
    (run / "checkpoints/best.ckpt").write_bytes(b"PK")
    (run / "config.yaml").write_text("model: text")
    (run / "val-classes.csv").write_text("class,f1\ncat")
    (run / "analysis").mkdir()
    (run / "analysis/analysis.npz").write_bytes(b"PK")
    (run / "figures").mkdir()
    (run / "figures/cut.png").write_bytes(b"\x89PNG")
    warnings = command("report", "a").err
    assert "config.yaml is not as fit wrote it" in warnings
    assert "the file for the table of classes is not" in warnings and "the file for spread against error" in warnings
    assert "cut.png is not a whole PNG" in warnings and "as numbers are left out" in warnings
    assert lt.Run("a").best == {"step": 30, "train/loss": 1.0, "val/loss": 2.0, "val/top1": 0.3}


def test_runs_are_found_by_folder_pattern_and_checkpoint(monkeypatch, capsys):
    for name in ("runs/s-16", "runs/s-8", "runs/s-8.old-1", "другие прогоны/team/s-8"):
        write_run(name)
    Path("runs/notes.txt").touch()
    monkeypatch.setenv("HOME", str(Path.cwd()))

    def labels(*places):
        return [row["run"] for row in lt.report(places).rows]

    assert labels("runs") == ["s-8", "s-16"]
    assert labels("runs/*") == ["s-16", "s-8", "s-8.old-1"] and "notes.txt is not a run" in capsys.readouterr().err
    assert labels("runs/s-8/checkpoints/best.ckpt", "runs/s-8", "~/другие прогоны") == [
        "runs/s-8",
        "другие прогоны/team/s-8",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "report needs a run"),
        ("nowhere", "nowhere: no such run folder"),
        ("a/checkpoints", "a/checkpoints: is not a run"),
        ("a --out a.pdf", "--out: got a.pdf; give a file that ends in .html"),
        ("a --x time", "--x: invalid choice"),
        ("a --metrics loss,top5", "--metrics: top5 is not logged."),
        ("a --out a/config.yaml/b.csv", "its folder cannot be made"),
        ("empty --out a.png", "nothing has been logged yet"),
    ],
)
def test_bad_input(command, arguments, message):
    write_run("a"), write_run("empty", losses=())
    assert message in command("report", *arguments.split(), expect=2).err
    assert not any(path.is_file() for path in Path().iterdir())


def test_the_limits_are_kept(command, monkeypatch):
    write_run("runs/a"), write_run("runs/b")
    monkeypatch.setattr(comparison, "MAX_RUNS", 1)
    monkeypatch.setattr(snapshot, "MAX_METRICS_BYTES", 100)
    assert "more than the 1 " in command("report", "runs", expect=2).err
    assert "larger than the 100 bytes" in command("report", "runs/a", expect=2).err


def test_the_picture_has_each_runs_curves_against_the_chosen_axis():
    runs = {"$a": write_run("a"), "_b": write_run("b", (1000.0, 4.0))}
    report = lt.report(runs, "curves.png", x="seconds", metrics=["val/loss", "top1"])
    loss, top1 = (figure := report.plot()).axes
    assert [line.get_xydata().tolist() for line in loss.lines] == [[[1.5, 3], [3, 1], [4.5, 2]], [[1.5, 1000], [3, 4]]]
    assert (loss.get_yscale(), top1.get_yscale()) == ("log", "linear")
    assert [text.get_text() for text in figure.legends[0].texts] == [r"\$a", "_b", "val"]
    assert Image.open("curves.png").size == tuple(figure.canvas.get_width_height())


def test_users_text_stays_text_in_a_table_and_in_a_cell():
    write_run("runs/=1+1", model=model(note="@SUM(1)", lr=-1e-5)), write_run("runs/<i>ü", model=model(note="<b>", lr=1))
    report = lt.report("runs", "table.csv")
    assert [(row["run"], row["model.note"], row["model.lr"]) for row in table("table.csv")] == [
        ("<i>ü", "<b>", "1"),
        ("'=1+1", "'@SUM(1)", "-1e-05"),
    ]
    assert "&lt;i&gt;ü" in (html := report._repr_html_()) and "<i>" not in html and "<b>" not in html


def test_a_report_imports_neither_torch_nor_a_runs_classes():
    write_run("a")
    Path("mine.py").write_text("raise SystemExit(9)")
    script = (
        "import sys; from lightning_tasks.cli.main import main; main(['report', 'a']); print('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.split()[-3:] == ["Wrote", "report.html", "False"]


def test_stages_differ_only_where_they_do():
    stages = [{"epochs": 2, "lr": [0.1, 0]}, {"epochs": 3}]
    other = [stages[0], {"epochs": 3, "data": {"image_size": 8}}]
    assert differing_settings([{"stages": stages}, {"stages": other}]) == {"stages[1].data.image_size": ["", "8"]}
    assert differing_settings([{"stages": stages}, {"stages": None}]) == {"stages": ["given", "null"]}


@given(
    st.dictionaries(
        st.sampled_from("abc"), st.integers(0, 2) | st.lists(st.integers(0, 2), max_size=2), min_size=3
    ).flatmap(lambda first: st.tuples(st.just(first), st.permutations(list(first.values()))))
)
def test_exactly_the_settings_that_differ_are_listed(drawn):
    first, second = drawn[0], dict(zip(drawn[0], drawn[1], strict=True))
    expected = {key: [json.dumps(first[key]), json.dumps(second[key])] for key in first if first[key] != second[key]}
    assert differing_settings([first, second]) == expected


@given(st.integers(3, 5000).flatmap(lambda n: st.tuples(st.just(n), st.integers(1, n - 2), st.integers(1, n - 1))))
def test_a_thinned_curve_keeps_its_ends_its_order_its_spike_and_its_first_gap(drawn):
    length, spike, gap = drawn
    values = np.linspace([9, 9], [0, 0], length)
    values[spike, 0] += 1
    values[gap:, 1] = np.nan
    kept = kept_rows(values, 20).tolist()
    assert {0, spike, gap, length - 1} <= set(kept) and kept == sorted(set(kept)) and len(kept) <= 20


@given(st.integers(1, 12), st.integers(1, 60))
def test_the_lines_of_an_epoch_are_spread_over_it(length, steps):
    axes = [{"step": done + 1, "epoch": done // length, "samples": 0, "seconds": 0} for done in range(steps)]
    train, val = as_columns([*(own | {"train/loss": 1} for own in axes), axes[-1] | {"val/loss": 1}])
    assert train.axis("epoch") == pytest.approx(np.arange(steps) / min(length, steps))
    assert val.axis("epoch") == train.axis("epoch")[-1]


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(0, 9) | st.none() | st.just("text"))))
def test_columns_hold_each_number_of_the_lines_in_order(lines):
    lines = [dict.fromkeys(("step", "epoch", "samples", "seconds"), step) | line for step, line in enumerate(lines)]
    found = {
        key: list(zip(own.axis("step"), np.nan_to_num(values, nan=-1), strict=True))
        for own in as_columns(lines)
        for key, values in zip(own.keys, own.values.T, strict=True)
    }
    numbers = {key: [line for line in lines if line.get(key, "text") != "text"] for key in "abc"}
    assert found == {
        key: [(line["step"], -1 if line[key] is None else line[key]) for line in own]
        for key, own in numbers.items()
        if own
    }


def test_a_mean_over_seeds_is_of_those_that_have_got_so_far():
    losses = {"a": (1, 1, 1, 1), "b": (3, None, 5), "again": (9,)}
    runs = [
        write_lines(name, [{"val/loss": loss} for loss in own], seed_everything=int(name == "b"), name=name)
        for name, own in losses.items()
    ]
    mean, again = (axes := lt.report(runs).plot().axes[0]).lines
    np.testing.assert_equal(mean.get_ydata(), [2, np.nan, 3, 1])
    assert again.get_ydata() == [9] and len(axes.collections) == 1
    assert "<td>3 (1 to 5)</td><td>2 of 2</td>" in lt.report(runs)._repr_html_()

    failed = write_lines("c", [{"val/loss": 99, "val/f1": 0.5}], seed_everything=2, outcome="failed")
    report = lt.report([*runs, failed], metrics=["loss"])
    assert "<td>3 (1 to 5)</td><td>2 of 3</td>" in report._repr_html_()
    assert report.plot("f1").axes[0].lines[0].get_ydata() == [0.5]


def test_a_metric_that_only_a_test_logged_is_in_the_table_and_has_no_curve(command):
    write_lines("a", [{"val/loss": 1}, {"command": "test", "test/f1": 0.25}])
    assert command("report", "a", "--metrics=f1").out.splitlines()[1].split()[:2] == ["a", "0.25"]
    assert len(lt.report("a", metrics="f1,loss").plot().axes) == 1
    assert "only a test has logged it" in command("report", "a", "--metrics=f1", "--out=a.png", expect=2).err


def test_the_classes_of_several_runs_lie_side_by_side_with_the_worst_first():
    for name, rows in {"a": "'-ve,2,0.9\ndog,2,0.5\nelk,0,0", "b": "'-ve,2,0.7\ndog,2,0.6"}.items():
        (write_run(f"runs/{name}") / "test-classes.csv").write_text(f"class,pictures,f1\n{rows}")
    table = findings.class_tables(lt.report("runs")._runs)["Classes in the test: F1"]
    assert [table.header, *table.body] == [["class", "a", "b"], ["dog", "0.500", "0.600"], ["-ve", "0.900", "0.700"]]


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from("=+-@"))
def test_a_number_stays_a_number_and_a_formula_does_not_stay_one(number, sign):
    assert as_text_cell(repr(number)) == repr(number) and as_text_cell(f"{sign}A{number}").startswith("'")
