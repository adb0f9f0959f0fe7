"""Running KataGo's engine so that it never outlives us. No torch is imported."""

import ctypes
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.files import PathLike, absolute
from lightning_tasks.core.machine import available_cores

_INSTALL = "Install KataGo (conda install -c conda-forge katago), and put it on PATH or give it as --katago PATH."
PUBLISHED_NETWORKS = (
    "KataGo's networks are published at https://katagotraining.org/networks, and the small ones that suit a CPU, "
    "b6c96 and b10c128, at https://katagoarchive.org/g170/neuralnets."
)
MODEL_EXTENSIONS = (".bin.gz", ".bin", ".txt.gz", ".txt")
_PR_SET_PDEATHSIG = 1
_GAMES_ON_A_GPU = 128  # as in KataGo's own config for self-play on one GPU


def thread_settings(threads: int) -> dict[str, object]:
    """Return the engine's settings for a number of cores. Two games for each keep the network threads busy."""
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


def gtp_settings(visits: int, threads: int) -> dict[str, object]:
    """Return the engine's settings for playing one game at a time, with nothing logged."""
    return {
        "maxVisits": visits,
        "numSearchThreads": threads,
        "numEigenThreadsPerModel": threads,
        "nnCacheSizePowerOfTwo": 17,
        "nnMutexPoolSizePowerOfTwo": 12,
        "ponderingEnabled": False,
        "lagBuffer": 1.0,
        "resignThreshold": -0.95,
        "resignConsecTurns": 3,
        **dict.fromkeys(("logAllGTPCommunication", "logSearchInfo", "logToStderr"), False),
    }


def is_engine_file(path: Path) -> bool:
    """Return whether a path has a model file's extension. A checkpoint, which is a zip, may be named ``.bin`` too."""
    has_extension = path.name.lower().endswith(MODEL_EXTENSIONS)
    return has_extension and not path.is_dir() and not (path.suffix.lower() == ".bin" and zipfile.is_zipfile(path))


class EngineConfig(Config):
    """The settings of every command that runs the engine."""

    katago: Path | None = setting(None)
    """The engine's program. The default is katago on PATH."""
    threads: int = setting(available_cores(), at_least=1)
    """The number of cores that the engine may use."""


class Engine:
    """The ``katago`` program, which is the given file or else the one on PATH."""

    def __init__(self, program: PathLike | None = None) -> None:
        found = shutil.which("katago" if program is None else absolute(program))
        if found is None:
            where = "katago: not found on PATH" if program is None else f"--katago: {program} is not a program"
            raise InputError(f"{where}. {_INSTALL}")
        self.program = absolute(found)

    def run(self, command: str, settings: Mapping[str, object], arguments: Sequence[PathLike], folder: Path) -> None:
        """Run a subcommand to its end in ``folder``, with the settings as its config file."""
        with tempfile.TemporaryDirectory() as scratch, Path(scratch, "output").open("w+b") as output:
            config = _written({**settings, **self._batching}, Path(scratch, f"{command}.cfg"))
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
            if status := self._run([command, "-config", config, *arguments], cwd=folder, **streams).returncode:
                raise RunFailed(f"katago {command} ended with status {status}: {last_words(output)}")

    def gtp_arguments(self, model: Path, settings: Mapping[str, object], scratch: Path) -> list[str]:
        return ["gtp", "-model", str(model), "-config", str(_written(settings, scratch / "gtp.cfg"))]

    def converse(self, model: Path, settings: Mapping[str, object], scratch: Path) -> None:
        """Speak GTP on this process's own input and output, until they end. Files are named from its folder."""
        if status := self._run(self.gtp_arguments(model, settings, scratch), stdin=sys.stdin).returncode:
            raise RunFailed(f"katago gtp ended with status {status}. Its own lines above say why.")

    def require_117(self, what: str) -> None:
        """Raise if the engine is older than 1.17, which ``what`` needs."""
        if (found := re.search(rb"v(\d+)\.(\d+)", self._version)) and (int(found[1]), int(found[2])) < (1, 17):
            problem = f"{what} needs KataGo 1.17 or later, and {self.program} is {found[0].decode()}"
            raise InputError(f"{problem}. Give a newer one as --katago PATH.")

    @cached_property
    def _version(self) -> bytes:
        return self._run(["version"], capture_output=True, stdin=subprocess.DEVNULL).stdout

    @property
    def _batching(self) -> dict[str, object]:
        """The settings for an engine on a GPU, which needs many games at once to fill its batches."""
        is_on_gpu = re.search(rb"Using (CUDA|TensorRT|OpenCL|Metal) backend", self._version)
        return dict.fromkeys(("numGameThreads", "nnMaxBatchSize"), _GAMES_ON_A_GPU) if is_on_gpu else {}

    def _run(self, arguments: Sequence[PathLike], **options: Any) -> subprocess.CompletedProcess[bytes]:
        try:
            # On an exception, such as an interrupt, run() kills the engine and waits for it.
            return subprocess.run([self.program, *arguments], preexec_fn=dies_with_us(), check=False, **options)
        except OSError as error:
            raise InputError(f"{self.program}: cannot be started ({error.strerror}). {_INSTALL}") from error


def last_words(output: IO[bytes]) -> str:
    """Return the last two lines of a program's output as one line."""
    output.seek(max(output.seek(0, os.SEEK_END) - 2000, 0))
    return " ".join(" ".join(output.read().decode(errors="replace").splitlines()[-2:]).split())


def _written(settings: Mapping[str, object], path: Path) -> Path:
    texts = {key: str(value).lower() if isinstance(value, bool) else value for key, value in settings.items()}
    path.write_text("".join(f"{key} = {text}\n" for key, text in texts.items()), "utf-8")
    return path


def dies_with_us() -> Callable[[], None] | None:
    """Return a hook with which Linux ends a child process even if this process is killed outright."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def in_child() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:  # it has been killed already
            os._exit(1)

    return in_child
