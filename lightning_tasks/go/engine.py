"""Running KataGo's engine so that it never outlives us. No torch is imported."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.files import PathLike, absolute

_INSTALL = "Install KataGo (conda install -c conda-forge katago), and put it on PATH or give it as --katago PATH."
_PR_SET_PDEATHSIG = 1


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_settings(threads: int) -> dict[str, object]:
    """A game and a network thread for each core. Twice the games keep the network threads busy."""
    return {
        "numGameThreads": 2 * threads,
        "numSearchThreads": 1,
        "numEigenThreadsPerModel": threads,
        "nnMaxBatchSize": 2 * threads,
        "nnCacheSizePowerOfTwo": 17,
        "nnMutexPoolSizePowerOfTwo": 12,
        "nnRandomize": True,
        "logSearchInfo": False,
        "logMoves": False,
        "logGamesEvery": 100,
        "logToStdout": True,
    }


class Engine:
    """The ``katago`` program: the given file, else the one on PATH."""

    def __init__(self, program: PathLike | None = None) -> None:
        found = shutil.which("katago" if program is None else absolute(program))
        if found is None:
            where = "katago: not found on PATH" if program is None else f"--katago: {program} is not a program"
            raise InputError(f"{where}. {_INSTALL}")
        self.program = absolute(found)

    def run(self, command: str, settings: Mapping[str, object], arguments: Sequence[PathLike], folder: Path) -> None:
        """Run a subcommand to its end in ``folder``, with the settings as its config file."""
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("w+b") as output:
            config = Path(scratch, f"{command}.cfg")
            config.write_text("".join(f"{key} = {_value(value)}\n" for key, value in settings.items()), "utf-8")
            try:
                # On an exception, such as an interrupt, run() kills the engine and waits for it.
                status = subprocess.run(
                    [self.program, command, "-config", config, *arguments],
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    preexec_fn=_dies_with_us(),
                    check=False,
                ).returncode
            except OSError as error:
                raise InputError(f"{self.program}: cannot be started ({error.strerror}). {_INSTALL}") from error
            if status:
                output.seek(max(output.seek(0, os.SEEK_END) - 2000, 0))
                last_words = " ".join(" ".join(output.read().decode(errors="replace").splitlines()[-2:]).split())
                raise RunFailed(f"katago {command} ended with status {status}: {last_words}")


def _value(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _dies_with_us() -> Callable[[], None] | None:
    """On Linux, have the kernel end the engine even if this process is killed outright."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it has been killed already
            os._exit(1)

    return in_child
