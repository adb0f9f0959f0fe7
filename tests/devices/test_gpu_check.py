"""``make gpu-check`` at tiny sizes on the CPU, and that it can fail."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import checks, jobs
from benchmarks.gpu_check.jobs import FAILED, PASSED, Case, Job, run_jobs
from benchmarks.short_runs.inputs import WORKLOADS
from tests import processes
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_it_passes_on_the_cpu(tmp_path):
    report = tmp_path / "the report.md"
    command = ["make", "gpu-check", "DEVICE=cpu", f"PYTHON={sys.executable}", f"REPORT={report}"]
    # Those of `make test` would be handed down.
    done = subprocess.run([*command, "ARGS="], cwd=ROOT, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr + (report.read_text() if report.exists() else "")
    rows = ["Agrees with the CPU", "bf16-mixed", "16-mixed", "Commands", "Resumes exactly", "Its checkpoint on a CPU"]
    for workload in WORKLOADS:
        assert all(f"| {workload} | {row} | passed |" in report.read_text() for row in [*rows, "Speed"])


def passes(case):
    return "fine"


def fails(case):
    raise ValueError("wrong")


def crashes(case):
    os._exit(9)


def hangs(case):
    Path("hanging").touch()
    time.sleep(600)


def test_it_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch):
    processes.Job(int).finish()  # so that the tests' server is the one that runs
    lists = [(fails, passes, crashes, passes), (passes, hangs), (passes,)]
    planned = [Job(Case("go", "cpu"), tmp_path / str(n), dict(zip("abcd", own))) for n, own in enumerate(lists)]  # noqa: B905
    # The time is up as soon as the second job hangs.
    real_wait, clock = jobs.wait, lambda: 10.0 * (tmp_path / "1/hanging").exists()
    monkeypatch.setattr(jobs, "wait", lambda running, _: real_wait(running, 0.02))
    monkeypatch.setattr(jobs, "time", type("Clock", (), {"monotonic": clock}))
    run_jobs(planned, 1, 5, lambda job: None)
    died = (FAILED, "its process died with status 9")
    assert [[(row.outcome, row.finding) for row in job.rows()] for job in planned] == [
        [(FAILED, "ValueError: wrong"), (PASSED, "fine"), died, died],
        [(PASSED, "fine"), (FAILED, "it ran out of time; give more --minutes")],
        [(FAILED, "no time was left to start it")],
    ]


def disagree():
    from lightning_tasks.lorenz import task

    case, errors = Case("lorenz", "cpu"), task.lead_errors
    checks._trained(case)
    task.lead_errors = lambda *args, **keywords: errors(*args, **keywords) * 1.03
    with pytest.raises(AssertionError, match=r"train/loss at step 1 is .* not within 2.0%"):
        checks.agrees_with_the_cpu(case)


def test_a_loss_that_is_three_percent_off_fails():
    processes.Job(disagree).finish()
