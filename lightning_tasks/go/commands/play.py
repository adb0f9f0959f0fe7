"""What ``go play`` does once its flags have been read. Torch is imported only for a network that is not cached yet."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lightning_tasks import __version__
from lightning_tasks.core.console import aside, display_path, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import absolute, atomic_write
from lightning_tasks.go.engine.process import PUBLISHED_NETWORKS, Engine, is_engine_file
from lightning_tasks.go.loop_record import newest_network_of_loop

# The files in a folder on which it can depend which network that folder stands for.
_NETWORK_FILES = ("*.ckpt", "checkpoints/*.ckpt", "model.config.json")


def play_network(engine: Engine, source: str | None, settings: Mapping[str, object]) -> None:
    """Speak GTP with the network of a model file, a checkpoint, a run or a loop."""
    if source is None or not (path := absolute(source)).exists():
        problem = "go play: needs a network" if source is None else f"{absolute(source)}: no such file or folder"
        raise InputError(f"{problem}. Give a run, a loop's folder or a model file. {PUBLISHED_NETWORKS}")
    with tempfile.TemporaryDirectory() as scratch:
        with aside():
            model = _model_file(engine, newest_network_of_loop(path) or path, Path(scratch))
        engine.converse(model, settings, Path(scratch))


def _model_file(engine: Engine, path: Path, scratch: Path) -> Path:
    """Return a model file as it is, or else the export of the network, which is cached until the network changes."""
    if is_engine_file(path):
        return path
    if (path / "model.bin.gz").is_file():
        return path / "model.bin.gz"
    cached = _place_in_cache(engine, path)
    if os.path.isfile(cached):  # noqa: PTH113 - Path's raises in a folder that is closed to the user
        echo(f"{_name_of(path)}: the cached export of {display_path(path)}")
        return cached

    from lightning_tasks.go.commands.networks import model_file

    exported = model_file(path, scratch, _name_of(path), engine)
    with suppress(OSError):  # without a cache, only the next start is slower
        cached.parent.mkdir(parents=True, exist_ok=True)
        for outdated in cached.parent.glob("*.bin.gz"):
            outdated.unlink()
        with exported.open("rb") as source, atomic_write(cached) as target:
            shutil.copyfileobj(source, target)
    return exported


def _name_of(path: Path) -> str:
    """Return the name of the run that a path is or lies in, or else that of the file."""
    if path.is_file() and (path.parent.name == "checkpoints" or path.stem in ("model", "checkpoint")):
        path = path.parent
    if path.name == "checkpoints":
        path = path.parent
    return path.stem if path.is_file() else path.name


def _place_in_cache(engine: Engine, path: Path) -> Path:
    """Return the file for this state of the network, in a folder for its path.

    The cache is the user's, because a Go program starts its engine in a folder of its own choice.
    """
    in_folder = [file for pattern in _NETWORK_FILES for file in path.glob(pattern)]
    files = [path, path.with_name("model.config.json")] if path.is_file() else in_folder
    state: list[object] = [__version__]
    for file in (*sorted(files), engine.program):
        with suppress(OSError):  # a run that is under way deletes its earlier checkpoints
            status = file.stat()
            state.append((file.name, status.st_ino, status.st_size, status.st_mtime_ns))
    cache = absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lightning-tasks" / "go-play"
    return cache / _digest(path) / f"{_digest(state)}.bin.gz"


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
