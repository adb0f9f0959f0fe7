"""Containers with a CPU quota, and file systems without locks."""

import errno
import fcntl
from pathlib import Path

import pytest

from lightning_tasks.core import machine
from lightning_tasks.core.locking import FolderLock, is_locked


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_the_cores_are_those_of_the_quota(monkeypatch, tmp_path, files, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    for name, text in (files | {"membership": "0::/job/step\n"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    assert machine.available_cores() == expected


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_a_killed_run_leaves_nothing_that_bars_the_next(monkeypatch, capsys, number):
    def refuse(*_):
        raise OSError(number, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    never_closed = FolderLock(Path("run"))
    FolderLock(Path("run")).close()
    assert "has no locks" in capsys.readouterr().err and not is_locked(Path("run"))
    never_closed.close()
