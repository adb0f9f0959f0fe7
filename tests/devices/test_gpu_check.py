"""``make gpu-check`` at tiny sizes on the CPU, that it can fail, and that its calls add up."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import checks, jobs, rivals, works
from benchmarks.gpu_check.jobs import FAILED, PASSED, Case, Job, Row, run_jobs
from benchmarks.gpu_check.ledger import Ledger
from benchmarks.short_runs.inputs import WORKLOADS
from lightning_tasks.core.errors import InputError
from tests import processes
from tests.support import ROOT

pytestmark = pytest.mark.slow
RESNET, B18, _ = works.LARGE


@pytest.mark.long
def test_it_passes_on_the_cpu(tmp_path):
    path = tmp_path / "the report.md"
    make = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", f"REPORT={path}"]
    # Those of `make test` would be handed down.
    done = subprocess.run([*make, "ARGS="], cwd=ROOT, capture_output=True, text=True, timeout=500)
    report = path.read_text() if path.exists() else ""
    assert done.returncode == 0 and "to do" not in report, done.stdout + done.stderr + report
    rows = ["Agrees with the CPU", "bf16-mixed", "16-mixed", "Commands", "Resumes exactly", "Its checkpoint on a CPU"]
    for workload in WORKLOADS:
        assert all(f"| {workload} | {row} | passed |" in report for row in rows)
    for work in (*works.SMALL, *works.LARGE, works.EVOLUTION):
        assert all(f"| {work.name}, {runner} | passed |" in report for runner in ("ours", "the plain loop"))
    assert "| Fashion-MNIST, ours | passed |" in report
    assert "| Decoding at batch 32, ours | passed |" in report
    assert "KATAGO=DIR" in report and "TIMM=DIR" in report


@pytest.fixture
def call(tmp_path, monkeypatch):
    """Call the check with time for so many jobs. Ours take 3,000 samples a second, and the others 2,000."""

    def call(room, *arguments, machine="H100", failing=None):
        ran = []

        def row_of(title):
            figures = {"speed": 3000 if title.endswith("ours") else 2000}
            figures = {"seconds": 19, "top1": 0.94} if "Fashion" in title else figures
            return Row(title, FAILED if title == failing else PASSED, "", figures=figures)

        def pretend(planned, at_once, deadline, on_end, *_):
            for job in planned[: room - len(ran)]:
                ran.append(list(job.checks))
                job.rows = list(map(row_of, job.checks)).copy
                on_end(job)

        monkeypatch.setattr(command, "run_jobs", pretend)
        options = command.create_parser().parse_args(["--device=cpu", f"--report={tmp_path}/report.md", *arguments])
        command.check(options, Ledger(tmp_path / "report.jsonl", machine), tmp_path)
        return ran

    return call


def test_calls_add_up_to_a_report_with_ratios_and_targets(call, tmp_path):
    first, second = call(20), call(99)
    assert len(first) == 20 and first + second == call(99, machine="another")
    assert not call(99)
    lines = {line.split(" | ")[0]: line for line in (tmp_path / "report.md").read_text().splitlines()}
    assert "| 3,000/s |  | KataGo's loop | 2,000/s | 1.50 | 1.25 times | yes |" in lines["| b18c384nbt"]
    assert "| 1.50 | 3 times, and at least 2 | no |" in lines["| b6c96 at 9x9"]
    assert "| 1.50 | 1.2 times and 5,500/s | no |" in lines["| ResNet-50 from JPEGs"]
    assert "| 20 s, top-1 0.945 | no |" in lines["| Fashion-MNIST"]
    assert "| the stock model | 2,000/s | 1.50 | 0.77 times | yes |" in lines["| Reading 8,000 tokens"]
    assert "| 1.50 | 3 times | no |" in lines["| Decoding at batch 32 in a CUDA graph"]
    assert "| bit-equal | yes |" in lines["| A stopped run under CUDA graphs"]


def test_a_failed_row_is_tried_again_last_and_a_checkpoint_is_trained_again_for_its_row(call):
    call(1, "--only=lorenz", failing="Commands")
    ran = call(99, "--only=lorenz")
    assert ran[:2] == [["Agrees with the CPU"], ["Its checkpoint on a CPU"]] and ran[-1] == ["Commands"]


def test_a_row_of_other_code_is_not_reused(call, tmp_path, capsys):
    (tmp_path / "train.py").write_text("first")
    options = ["--only=timm", f"--timm={tmp_path}"]
    assert call(1, *options) and not call(1, *options)
    (tmp_path / "other").mkdir()
    (tmp_path / "other/train.py").write_text("second")
    assert call(1, "--only=timm", f"--timm={tmp_path}/other")
    assert "has 1 of them only for other code or another machine" in capsys.readouterr().out


def test_a_run_that_gave_up_compiling_counts_as_eager(tmp_path):
    chosen = "Device: 1 x H100\nStep:   compiled and replayed as CUDA graphs, as that was asked for\n"
    (tmp_path / "log.txt").write_text(chosen)
    assert checks.step_of(tmp_path) == "compiled and replayed as CUDA graphs, as that was asked for"
    (tmp_path / "log.txt").write_text(chosen + "A part of the step is not replayed as a CUDA graph, as it waits.\n")
    assert checks.step_of(tmp_path).startswith("not replayed")
    (tmp_path / "log.txt").write_text(chosen + "warning: the step stays eager, as the gradients differ.\n")
    assert checks.step_of(tmp_path) == "eager, as the gradients differ."


def test_bad_input_is_named(call, tmp_path):
    with pytest.raises(InputError, match="no row's workload or title has 'chess'"):
        call(1, "--only=go,chess")
    (tmp_path / "report.jsonl").write_text('{"key": ')
    with pytest.raises(InputError, match=r"report.jsonl: line 1 is not a row"):
        call(1)


def test_it_reads_the_rivals_speeds_and_reports_their_errors(tmp_path, monkeypatch):
    (tmp_path / "python").mkdir()
    (tmp_path / rivals.KATAGO_SCRIPT).write_text(
        "print('Warmup took 9 s\\n  Per-iter:  2.50 ms  (std 1.00 ms, min  2.00 ms, max  7.00 ms)')"
    )
    assert rivals.katago(tmp_path, B18, Case("go", "cuda")).figures == {"speed": 2000}
    (tmp_path / rivals.TIMM_SCRIPT).write_text("for step in range(9): print(f'Train: 0 [{step:>4d}/250 (  0%)]')")
    monkeypatch.setattr(works.Work, "write_jpegs", lambda *_: "images")
    monkeypatch.setattr(rivals, "time", type("Clock", (), {"perf_counter": iter([60, 60.5]).__next__}))
    assert rivals.timm(tmp_path, RESNET, Case("vision", "cpu")).figures == {"speed": 8}
    (tmp_path / rivals.TIMM_SCRIPT).write_text("raise MemoryError('too large')")
    with pytest.raises(RuntimeError, match="Its last line: MemoryError: too large"):
        rivals.timm(tmp_path, RESNET, Case("vision", "cpu"))


def passes(case):
    return "fine"


def fails(case):
    raise ValueError("wrong")


def crashes(case):
    os._exit(9)


def hangs(case):
    Path("hanging").touch()
    time.sleep(600)


@pytest.mark.parametrize(("patience", "hang"), [(9, [(FAILED, "it ran out of time; give more --minutes")]), (11, [])])
def test_it_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch, patience, hang):
    processes.Job(int).finish()  # so that the tests' server is the one that runs
    lists = [(fails, passes, crashes, passes), (passes, hangs), (passes,)]
    planned = [Job(Case("go", "cpu"), tmp_path / str(n), dict(zip("abcd", own))) for n, own in enumerate(lists)]  # noqa: B905
    # The time is up as soon as the second job hangs.
    real_wait, clock = jobs.wait, lambda: 10.0 * (tmp_path / "1/hanging").exists()
    monkeypatch.setattr(jobs, "wait", lambda running, _: real_wait(running, 0.02))
    monkeypatch.setattr(jobs, "time", type("Clock", (), {"monotonic": clock}))
    run_jobs(planned, 1, 5, lambda job: None, patience)
    assert [[(row.outcome, row.finding) for row in job.rows()] for job in planned] == [
        [(FAILED, "ValueError: wrong"), (PASSED, "fine"), (FAILED, "its process died with status 9")],
        [(PASSED, "fine"), *hang],
        [],
    ]


def ticks(case):
    """Write lines until the timed job has ended."""
    with Path("../ticks").open("a", buffering=1) as file:
        while not Path("../timed").exists():
            print(file=file), time.sleep(0.002)
    return "went on"


def is_timed(case):
    while not (ticked := Path("../ticks")).exists():
        time.sleep(0.002)
    with jobs.alone(case):
        before = ticked.stat().st_size
        time.sleep(0.1)
        Path("../timed").write_text(str(ticked.stat().st_size - before))
        if case.workload == "crashing":
            os._exit(9)
    return "timed"


def comes_last(case):
    return Path("../timed").read_text()


@pytest.mark.parametrize(("workload", "waits"), [("go", {"gigabytes": 2}), ("crashing", {"after": "1"})])
def test_the_others_rest_while_a_job_is_timed_and_jobs_wait_for_memory_or_each_other(tmp_path, workload, waits):
    processes.Job(int).finish()
    case, waits = Case(workload, "cpu", True), {key: tmp_path / v if key == "after" else v for key, v in waits.items()}
    planned = [Job(case, tmp_path / str(n), {"": run}, gigabytes=1) for n, run in enumerate([ticks, is_timed])]
    planned.append(Job(case, tmp_path / "2", {"": comes_last}, **waits))
    run_jobs(planned, 3, time.monotonic() + 60, lambda job: None, 60, gigabytes=3)
    assert [planned[n].rows()[0].finding for n in (0, 2)] == ["went on", "0"]


def disagree():
    from lightning_tasks.lorenz import task

    case, errors = Case("lorenz", "cpu"), task.lead_errors
    checks._trained(case)
    task.lead_errors = lambda *args, **keywords: errors(*args, **keywords) * 1.03
    with pytest.raises(AssertionError, match=r"train/loss at step 1 is .* not within 2.0%"):
        checks.agrees_with_the_cpu(case)


def test_a_loss_that_is_three_percent_off_fails():
    processes.Job(disagree).finish()
