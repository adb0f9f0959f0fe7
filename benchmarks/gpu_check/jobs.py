"""Rows of the report, run in processes of their own so that a crash or a hang costs no others."""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

# A server that has imported torch, and has not touched the GPU, starts a job at once. Metal does not bear a fork.
PROCESSES = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "forkserver")
PASSED, SKIPPED, FAILED = "passed", "skipped", "FAILED"


class Case(NamedTuple):
    workload: str
    device: str
    is_full_size: bool = False


class Row(NamedTuple):
    title: str
    outcome: str
    finding: str
    seconds: float = 0
    details: str = ""


class Skipped(Exception):
    """The row does not apply here."""


@dataclass
class Job:
    """Each check returns what it found, or raises. They run in turn, in ``folder``."""

    case: Case
    folder: Path
    checks: dict[str, Callable[[Case], str]]
    environment: dict[str, str] = field(default_factory=dict)
    ending: str = "no time was left to start it"

    def rows(self) -> list[Row]:
        """One for each check, also for those that it did not get to."""
        done = [Row(*json.loads(line)) for line in self._text("rows.jsonl").splitlines()]
        printed = self._text("output.txt")[-2000:]
        return done + [Row(title, FAILED, self.ending, 0, printed) for title in list(self.checks)[len(done) :]]

    def _text(self, name: str) -> str:
        return path.read_text(encoding="utf-8", errors="replace") if (path := self.folder / name).exists() else ""

    def _work(self) -> None:
        os.setsid()  # so that its loaders and compilers can be killed with it
        multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)
        os.environ.update(self.environment)
        os.chdir(self.folder)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open("output.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644), stream.fileno())
        for title, check in self.checks.items():
            started, details = time.monotonic(), ""
            try:
                outcome, finding = PASSED, check(self.case)
            except Skipped as reason:
                outcome, finding = SKIPPED, str(reason)
            except Exception as error:
                outcome, finding, details = FAILED, f"{type(error).__name__}: {error}"[:300], traceback.format_exc()
            with (self.folder / "rows.jsonl").open("a", encoding="utf-8") as file:
                print(json.dumps(Row(title, outcome, finding, time.monotonic() - started, details)), file=file)


def run_jobs(jobs: Sequence[Job], at_once: int, deadline: float, on_end: Callable[[Job], None]) -> None:
    """Until ``deadline`` by the monotonic clock, when those that are still running are killed."""
    waiting, running = list(jobs), {}

    def end(sentinel: int, reason: str | None) -> None:
        job, process = running.pop(sentinel)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill(), process.join()
        job.ending = reason or f"its process died with status {process.exitcode}"
        on_end(job)

    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            if waiting and len(running) < at_once:
                (job := waiting.pop(0)).folder.mkdir(parents=True)
                (process := PROCESSES.Process(target=job._work)).start()
                running[process.sentinel] = job, process
            else:
                for sentinel in wait(running, left):
                    end(sentinel, None)
    finally:
        for sentinel in list(running):
            end(sentinel, "it ran out of time; give more --minutes")
