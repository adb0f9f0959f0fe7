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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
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
_SETTINGS_ON_A_GPU = {"numGameThreads": _GAMES_ON_A_GPU, "nnMaxBatchSize": _GAMES_ON_A_GPU, "nnCacheSizePowerOfTwo": 19}
_SEARCH_THREADS_ON_A_GPU = 16
_GAMES_PER_CORE = 2  # which keep the network's threads busy
_NICENESS = 5


def thread_settings(threads: int) -> dict[str, object]:
    """Return the engine's settings for a number of cores."""
    return {
        "numGameThreads": _GAMES_PER_CORE * threads,
        "numSearchThreads": 1,
        "numEigenThreadsPerModel": threads,
        "nnMaxBatchSize": _GAMES_PER_CORE * threads,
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
        self.start(command, settings, arguments, folder).wait()

    def start(
        self, command: str, settings: Mapping[str, object], arguments: Sequence[PathLike], folder: Path
    ) -> "Running":
        """Start what ``run`` runs, and return at once. Call it from a thread that outlives the subcommand."""
        if self.is_on_gpu:
            settings = {**settings, **_SETTINGS_ON_A_GPU}
        with ExitStack() as held, self._starting():
            scratch = held.enter_context(tempfile.TemporaryDirectory())
            output = held.enter_context(Path(scratch, "output").open("w+b"))
            words = [self.program, command, "-config", _written(settings, Path(scratch, f"{command}.cfg")), *arguments]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
            process = held.enter_context(subprocess.Popen(words, cwd=folder, preexec_fn=dies_with_us(), **streams))
            held.callback(process.kill)
            return Running(command, process, output, held.pop_all())

    @property
    def is_on_gpu(self) -> bool:
        """Whether the engine was built for anything but a CPU."""
        return re.search(rb"Using (?!Eigen)\S+ backend", self._version) is not None

    def games_at_once(self, threads: int) -> int:
        """Return the number of games that the engine plays side by side when it has so many cores."""
        return _GAMES_ON_A_GPU if self.is_on_gpu else _GAMES_PER_CORE * threads

    def search_threads(self, threads: int, visits: int) -> int:
        """Return the threads for the search of one game, each of which adds a position to a GPU's batch.

        They search side by side without each other's results, so there are at most an eighth as many as visits.
        """
        return max(min(_SEARCH_THREADS_ON_A_GPU if self.is_on_gpu else threads, visits // 8), 1)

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

    def _run(self, arguments: Sequence[PathLike], **options: Any) -> subprocess.CompletedProcess[bytes]:
        with self._starting():
            # On an exception, such as an interrupt, run() kills the engine and waits for it.
            return subprocess.run([self.program, *arguments], preexec_fn=dies_with_us(), check=False, **options)

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"{self.program}: cannot be started ({error.strerror}). {_INSTALL}") from error


class Running:
    """A subcommand of the engine that is under way, until ``wait`` or ``close``."""

    def __init__(self, command: str, process: "subprocess.Popen[bytes]", output: IO[bytes], held: ExitStack) -> None:
        self._command, self._process, self._output, self._held = command, process, output, held

    def give_way(self) -> None:
        """Let this process have the cores first, so that the engine takes what it leaves."""
        if sys.platform != "win32":
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)

    def wait(self) -> None:
        """Wait for its end, and raise if it has failed."""
        with self._held:
            if status := self._process.wait():
                raise RunFailed(f"katago {self._command} ended with status {status}: {last_words(self._output)}")

    def close(self) -> None:
        """Kill it, unless it has ended."""
        self._held.close()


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
