"""Rows of the report, run in processes of their own so that a crash or a hang costs no others.

Most of a timed row's time goes into compiling, so jobs run side by side, and the others are paused while one is timed.
"""

import json
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.gpu_check import ROOT

# A server that has imported torch, and has not touched the GPU, starts a job at once. Metal does not bear a fork.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "forkserver")
PASSED, SKIPPED, FAILED, TO_DO = "passed", "skipped", "FAILED", "to do"
_OUR_CODE = tuple(ROOT / name for name in ("lightning_tasks", "callbacks", "configs", "datamodules", "benchmarks"))
_DRAINING_SECONDS = 0.5  # in which the device finishes what the paused jobs have given it
_scheduler: Connection | None = None  # in a job's process


class Case(NamedTuple):
    workload: str
    device: str
    is_full_size: bool = False

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")


class Measured(NamedTuple):
    """What a check found, in words and as figures for the report to compare."""

    finding: str
    figures: dict[str, Any]


class Row(NamedTuple):
    title: str
    outcome: str
    finding: str
    seconds: float = 0
    details: str = ""
    figures: dict[str, Any] = {}  # noqa: RUF012 - a field's default
    call: str = ""  # when the call that ran it began


class Skipped(Exception):
    """The row does not apply here."""


@dataclass
class Job:
    """Each check returns what it found, or raises. They run in turn, in ``folder``."""

    case: Case
    folder: Path
    checks: dict[str, Callable[[Case], str | Measured]]
    environment: dict[str, str] = field(default_factory=dict)
    sources: tuple[Path, ...] = _OUR_CODE  # the code that its results depend on
    gigabytes: float = 0  # the most of the device's memory that it takes
    after: Path | None = None  # the folder of a job that must have ended
    failure: str | None = None  # of the check that was running when its process ended

    def rows(self) -> list[Row]:
        """Return a row for each check that ended. Those that it did not get to are left for another call."""
        rows = [Row(*json.loads(line)) for line in self._text("rows.jsonl").splitlines()]
        if self.failure is not None and len(rows) < len(self.checks):
            rows.append(Row(list(self.checks)[len(rows)], FAILED, self.failure, 0, self._text("output.txt")[-2000:]))
        return rows

    def _text(self, name: str) -> str:
        return path.read_text(encoding="utf-8", errors="replace") if (path := self.folder / name).exists() else ""

    def _work(self, scheduler: Connection) -> None:
        global _scheduler
        _scheduler = scheduler
        os.setsid()  # so that its loaders and compilers can be killed with it
        multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
        os.environ.update(self.environment)
        os.chdir(self.folder)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644), stream.fileno())
        for title, check in self.checks.items():
            started, details, figures = time.monotonic(), "", {}
            try:
                found = check(self.case)
                outcome, (finding, figures) = PASSED, found if isinstance(found, Measured) else (found, {})
            except Skipped as reason:
                outcome, finding = SKIPPED, str(reason)
            except Exception as error:
                outcome, finding, details = FAILED, f"{type(error).__name__}: {error}"[:300], traceback.format_exc()
            with (self.folder / "rows.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps(Row(title, outcome, finding, time.monotonic() - started, details, figures)), file=file)


@contextmanager
def alone(case: Case) -> Iterator[None]:
    """Have all other jobs paused for the length of a block. At tiny sizes no figure depends on that."""
    if _scheduler is None or not case.is_full_size:
        yield
        return
    _scheduler.send(True)
    _scheduler.recv()
    time.sleep(_DRAINING_SECONDS)
    try:
        yield
    finally:
        _scheduler.send(False)


class _Running(NamedTuple):
    job: Job
    process: Any
    connection: Connection
    started: float

    def signal(self, number: int) -> None:
        for send in (os.killpg, os.kill):  # it may not have a group of its own yet
            with suppress(ProcessLookupError, PermissionError):
                send(self.process.pid, number)


def run_jobs(
    jobs: Sequence[Job],
    at_once: int,
    deadline: float,
    on_end: Callable[[Job], None],
    patience: float,
    gigabytes: float = math.inf,
) -> None:
    """Run as many jobs at a time as fit the device, until ``deadline`` by the monotonic clock, and then kill the rest.

    A killed job has failed only if it had ``patience`` seconds. Otherwise a hang would use up every later call too.
    """
    waiting, running, timed = list(jobs), list[_Running](), list[_Running]()

    def can_start(job: Job) -> bool:
        others = [other.job for other in running]
        fits = not others or job.gigabytes + sum(other.gigabytes for other in others) <= gigabytes
        return fits and len(others) < at_once and job.after not in [other.folder for other in waiting + others]

    def start(job: Job) -> None:
        waiting.remove(job)
        job.folder.mkdir(parents=True, exist_ok=True)
        ours, theirs = PROCESSES.Pipe()
        running.append(_Running(job, PROCESSES.Process(target=job._work, args=[theirs]), ours, time.monotonic()))
        running[-1].process.start()
        # Its end stays open here, so that its death is told by the process alone.
        open_ends.append(theirs)

    def pause_others(one: _Running, is_paused: bool) -> None:
        timed[:] = [one] if is_paused else []
        for other in running:
            if other is not one:
                other.signal(signal.SIGSTOP if is_paused else signal.SIGCONT)

    def end(one: _Running, has_exited: bool) -> None:
        one.signal(signal.SIGKILL)
        one.process.join()
        running.remove(one)
        if has_exited:
            pause_others(one, False)
            one.job.failure = f"its process died with status {one.process.exitcode}"
        elif time.monotonic() - one.started > patience:
            one.job.failure = "it ran out of time; give more --minutes"
        on_end(one.job)

    open_ends: list[Connection] = []
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            if not timed and (job := next(filter(can_start, waiting), None)):
                start(job)
                continue
            heard = {handle: one for one in timed or running for handle in (one.connection, one.process.sentinel)}
            for handle in wait(heard, left)[:1]:
                if handle is not (one := heard[handle]).connection:
                    end(one, has_exited=True)
                else:
                    pause_others(one, is_paused := one.connection.recv())
                    if is_paused:
                        one.connection.send(None)
    finally:
        for one in list(running):
            end(one, has_exited=False)
