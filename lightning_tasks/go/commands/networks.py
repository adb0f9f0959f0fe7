"""Networks on their way out: to the engine, to KataGo's scripts, and into a match."""

import tempfile
from itertools import count
from pathlib import Path
from typing import Any

import torch

from lightning_tasks.api.loading import LoadedCheckpoint
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors
from lightning_tasks.go.engine import Engine
from lightning_tasks.go.engine_file import engine_bytes, engine_name, write_engine_file
from lightning_tasks.go.katago_checkpoint import (
    as_katago_checkpoint,
    readers_of,
    with_plain_gammas,
    write_katago_checkpoint,
)
from lightning_tasks.go.match import Match, Result
from lightning_tasks.go.original import SavedNetwork, has_average, is_engine_file, read_go_checkpoint, saved_network
from lightning_tasks.storage.checkpoint_format import ENTRY

UNTRAINED = "untrained"


def checkpoint_in(source: PathLike) -> Path:
    """A file, or what a folder stands for: KataGo's training or export folder, else one of our runs."""
    path = absolute(source)
    if not path.is_dir():
        return path
    own = next((file for name in ("checkpoint.ckpt", "model.ckpt") if (file := path / name).is_file()), None)
    return own or LoadedCheckpoint.find(source).path


def network_to_play(source: PathLike, weights: Any = None) -> SavedNetwork:
    """By default the averaged weights, if they were ever updated."""
    path = checkpoint_in(source)
    checkpoint = read_go_checkpoint(path)
    return saved_network(checkpoint, weights or ("averaged" if has_average(checkpoint) else "live"), path)


def engine_file_of(saved: SavedNetwork, name: str, as_version: int | None = None, trained: bool = True) -> bytes:
    """The contents of the engine's file. Without ``trained`` it has the architecture's initial weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(saved.seed)
        network = saved.fresh_network()
    if trained:
        saved.load_into(network)
    try:
        return engine_bytes(network, name, as_version)
    except InputError as error:
        raise error if str(error).startswith("--") else InputError(f"{saved.path}: {error}") from None


def export_network(
    source: PathLike, out: PathLike, name: str | None = None, weights: Any = None, as_version: int | None = None
) -> Path:
    """Write the engine's file. Nothing is written for a network that the engine cannot run."""
    path = absolute(out)
    if not path.name.lower().endswith((".bin.gz", ".bin")):
        raise InputError(f"{out}: the engine knows its files by their ending. Give a name that ends in .bin.gz.")
    stem = path.name[: path.name.lower().rindex(".bin")]
    saved = network_to_play(source, weights)
    contents = engine_file_of(
        saved, engine_name(path.parent.name if stem == "model" else stem) if name is None else name, as_version
    )
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_engine_file(contents, path)
    echo(f"Wrote {display_path(path)} with the {saved.weights_name} weights of {display_path(saved.path)}.")
    return path


def convert_checkpoint(source: PathLike, out: PathLike) -> Path:
    """Write a checkpoint that KataGo's scripts read. One of KataGo's own is made readable for both of its versions."""
    path, target = checkpoint_in(source), absolute(out)
    if target.is_dir() or target.resolve() == path.resolve():
        raise InputError(
            f"{out}: is {'a folder' if target.is_dir() else 'the checkpoint itself'}. Give a new file's name."
        )
    checkpoint = read_go_checkpoint(path)
    saved = saved_network(checkpoint, "live", path)
    network = saved.fresh_network()
    saved.load_into(network)
    if ENTRY in checkpoint:
        converted = as_katago_checkpoint(checkpoint)
    else:
        converted = checkpoint | {"model": saved.weights, "config": {"use_attention_pool": False} | saved.config}
    readers = readers_of(network.arch)
    if not readers:
        raise InputError(f"{path}: no version of KataGo implements this architecture. Keep it in our form.")
    write_katago_checkpoint(with_plain_gammas(converted) if "December 2024" in readers else converted, target)
    echo(f"Wrote {display_path(target)} from {display_path(path)}, for KataGo's scripts of {' and of '.join(readers)}.")
    return target


def play_match(engine: Engine, match: Match, first: PathLike, second: PathLike, folder: PathLike) -> Result:
    """Play two networks, each a model file or anything that can be exported, and keep the games in a new file."""
    records = next(path for number in count(1) if not (path := absolute(folder) / f"match-{number}.sgfs").exists())
    with tempfile.TemporaryDirectory() as scratch:
        models = [
            _model_file(source, other, Path(scratch), name)
            for source, other, name in ((first, second, "A"), (second, first, "B"))
        ]
        echo(f"Playing {match.games} games on {match.board_size}x{match.board_size} at {match.visits} visits.")
        result = match.play(engine, models[0], models[1], records)
    echo(f"A against B: {result}")
    echo(f"Games: {display_path(records)}")
    return result


def _model_file(source: PathLike, opponent: PathLike, scratch: Path, player: str) -> Path:
    path = absolute(source)
    path = path / "model.bin.gz" if (path / "model.bin.gz").is_file() else path
    if is_engine_file(path) and not path.is_dir():
        if not path.is_file():
            raise InputError(f"{source}: no such model file. Check the path.")
        echo(f"{player}: {display_path(path)}")
        return path
    is_untrained = str(source) == UNTRAINED and not path.exists()
    if is_untrained and is_engine_file(absolute(opponent)):
        raise InputError(f"{UNTRAINED}: takes its architecture from the other player. Give that one as a checkpoint.")
    saved = network_to_play(opponent if is_untrained else source)
    write_engine_file(engine_file_of(saved, player, trained=not is_untrained), scratch / f"{player}.bin.gz")
    echo(f"{player}: the {'initial' if is_untrained else saved.weights_name} weights of {display_path(saved.path)}")
    return scratch / f"{player}.bin.gz"
