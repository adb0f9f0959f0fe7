"""What ``go export``, ``go convert`` and ``go match`` do once their flags have been read."""

import glob
import json
import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from lightning_tasks.api.loading import LoadedCheckpoint
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors, write_text
from lightning_tasks.core.local_copies import readable
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.engine.games import GTP, Match, Result, saved_result
from lightning_tasks.go.engine.model_writer import engine_bytes, engine_name, write_engine_file
from lightning_tasks.go.engine.process import PUBLISHED_NETWORKS, Engine, is_engine_file
from lightning_tasks.go.engine.referee import Program, play_games
from lightning_tasks.go.katago.checkpoint import as_katago_checkpoint, with_plain_gammas, write_katago_checkpoint
from lightning_tasks.go.loop_record import LoopRecord, newest_network_of_loop
from lightning_tasks.go.original import SavedNetwork, has_average, is_from_v117, read_go_checkpoint, saved_network
from lightning_tasks.storage.checkpoint_format import ENTRY
from lightning_tasks.storage.results import writing_result, writing_results

UNTRAINED = "untrained"


def checkpoint_in(source: PathLike) -> Path:
    """Return a file as it is, or the checkpoint of KataGo's training folder, of its export folder, or of our run."""
    path = readable(source)
    if not path.is_dir():
        return path
    katagos = next((file for name in ("checkpoint.ckpt", "model.ckpt") if (file := path / name).is_file()), None)
    return katagos or LoadedCheckpoint.find(source).path


def network_to_play(source: PathLike, weights: Any = None) -> SavedNetwork:
    """Return the network of a file or a folder, by default with the averaged weights if they were ever updated."""
    path = checkpoint_in(source)
    checkpoint = read_go_checkpoint(path)
    return saved_network(checkpoint, weights or ("averaged" if has_average(checkpoint) else "live"), path)


def engine_file_of(saved: SavedNetwork, name: str, trained: bool = True, **options: Any) -> bytes:
    """Return the contents of the engine's model file. Without ``trained`` it has the network's initial weights."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(saved.seed)
        network = saved.fresh_network()
    if trained:
        saved.load_into(network)
    try:
        return engine_bytes(network, name, **options)
    except InputError as error:
        raise error if str(error).startswith("--") else InputError(f"{saved.path}: {error}") from None


def export_network(
    source: PathLike, out: PathLike, name: str | None, weights: Any, with_metadata: bool, **options: Any
) -> None:
    """Write the engine's file. Nothing is written for a network that the engine cannot run.

    ``with_metadata`` writes the counters to metadata.json beside it, as KataGo's script does.
    ``options`` are those of ``engine_bytes``.
    """
    path = absolute(out)
    if not path.name.lower().endswith((".bin.gz", ".bin")):
        raise InputError(f"{out}: the engine knows its files by their extension. Give a name that ends in .bin.gz.")
    stem = path.name[: path.name.lower().rindex(".bin")]
    saved = network_to_play(source, weights)
    if path.resolve() == saved.path.resolve():
        raise InputError(f"{out}: is the network's own file. Give a new file's name.")
    name = engine_name(path.parent.name if stem == "model" else stem) if name is None else name
    contents = engine_file_of(saved, name, **options)
    names = [glob.escape(path.name), *(["metadata.json"] if with_metadata else [])]
    with writing_results(path.parent, names, "OUT") as staging, reporting_write_errors(path):
        write_engine_file(contents, staging / path.name)
        if with_metadata:
            write_metadata(saved, staging)
    echo(f"Wrote {display_path(path)} with the {saved.weights_name} weights of {display_path(saved.path)}.")
    if (arch := Architecture.from_config(saved.config)).has_plain_ffn:
        warn("KataGo's Eigen, CUDA and OpenCL engines refuse its ffng blocks. To play, train a kind with SwiGLU.")
    elif arch.needs_engine_117:
        echo("It needs KataGo 1.17 or later.")


def write_metadata(saved: SavedNetwork, folder: Path) -> None:
    counters = {"global_step_samples": saved.samples, "total_num_data_rows": saved.data_rows}
    write_text(folder / "metadata.json", json.dumps(counters))


def convert_checkpoint(source: PathLike, out: PathLike) -> None:
    """Write a checkpoint that KataGo's scripts read. One of KataGo's own is made readable for both of its versions."""
    path, target = checkpoint_in(source), absolute(out)
    if target.is_dir() or target.resolve() == path.resolve():
        problem = "a folder" if target.is_dir() else "the checkpoint itself"
        raise InputError(f"{out}: is {problem}. Give a new file's name.")
    checkpoint = read_go_checkpoint(path)
    saved = saved_network(checkpoint, "live", path)
    network = saved.fresh_network()
    saved.load_into(network)
    if ENTRY in checkpoint:
        converted = as_katago_checkpoint(checkpoint)
    else:
        converted = checkpoint | {"model": saved.weights, "config": {"use_attention_pool": False} | saved.config}
    readers = network.arch.readers
    if is_from_v117(converted) and ENTRY in checkpoint:
        readers = [name for name in readers if name == "v1.17"]
    if not readers:
        raise InputError(f"{path}: no version of KataGo implements this architecture. Keep it in our form.")
    with writing_result(target, "OUT") as staged:
        write_katago_checkpoint(with_plain_gammas(converted) if "December 2024" in readers else converted, staged)
    echo(f"Wrote {display_path(target)} from {display_path(path)}, for KataGo's scripts of {' and of '.join(readers)}.")


def model_file(source: PathLike, scratch: Path, label: str, engine: Engine, trained: bool = True) -> Path:
    """Return the engine's model file for a file or a folder, after exporting it into ``scratch`` if need be."""
    path = readable(source)
    source, path = (newest, newest) if (newest := newest_network_of_loop(path)) else (source, path)
    path = path / "model.bin.gz" if (path / "model.bin.gz").is_file() and trained else path
    if is_engine_file(path) and trained:
        if not path.is_file():
            raise InputError(f"{source}: no such model file. Check the path. {PUBLISHED_NETWORKS}")
        echo(f"{label}: {display_path(path)}")
        return path
    saved = network_to_play(source)
    name = engine_name(label)
    contents = engine_file_of(saved, name, trained=trained)
    if Architecture.from_config(saved.config).needs_engine_117:
        engine.require_117(f"{source}: this network")
    write_engine_file(contents, scratch / f"{name}.bin.gz")
    echo(f"{label}: the {saved.weights_name if trained else 'initial'} weights of {display_path(saved.path)}")
    return scratch / f"{name}.bin.gz"


def board_size_for(players: Sequence[str]) -> int | None:
    """Return the board size that a match's networks were trained on, or None if no player is a network."""
    networks = [player for player in players if not player.startswith(GTP) and absolute(player).exists()]
    sizes = {size for network in networks if (size := _trained_board_size(absolute(network)))}
    if len(sizes) == 1 or not networks:
        return next(iter(sizes), None)
    problem = f"were trained on {' and '.join(map(str, sorted(sizes)))}" if sizes else "do not say which they know"
    raise InputError(f"--board-size: the networks {problem}. Give the board to play on, such as 9 or 19.")


def _trained_board_size(path: Path) -> int | None:
    """Return the size that a loop's folder or our checkpoint records. KataGo's files record none."""
    for folder in (path, *path.parents[:3]):
        if record := LoopRecord.read(folder / "loop.json"):
            return record.board_size
    if is_engine_file(path) or (path / "model.bin.gz").is_file():
        return None
    size: int | None = read_go_checkpoint(checkpoint_in(path)).get(ENTRY, {}).get("go", {}).get("board_size")
    return size


def play_match(engine: Engine | None, match: Match, first: PathLike, second: PathLike, folder: PathLike) -> Result:
    """Play a match between networks or ``gtp:COMMAND`` programs, and write the games to a new file."""
    records = next(path for number in count(1) if not (path := absolute(folder) / f"match-{number}.sgfs").exists())
    with tempfile.TemporaryDirectory() as scratch:
        players = [
            _player(str(source), str(other), Path(scratch), name, engine)
            for source, other, name in ((first, second, "A"), (second, first, "B"))
        ]
        models = [player for player in players if isinstance(player, Path)]
        visits = f" at {match.visits} visits" if models else ""
        echo(f"Playing {match.games} games on {match.board_size}x{match.board_size}{visits}.")
        if len(models) == 2:
            result = match.play(engine or Engine(), models[0], models[1], records)
        else:
            commands = [
                side if isinstance(side, list) else _as_program(engine, match, side, scratch) for side in players
            ]
            result = saved_result(play_games(match, commands), records)
    echo(f"A against B: {result}")
    echo(f"Games: {display_path(records)}")
    return result


def check_player(engine: Engine, source: str) -> None:
    """Raise now what a match would raise about a player that is missing or cannot be started."""
    with tempfile.TemporaryDirectory() as scratch:
        if isinstance(player := _player(source, GTP, Path(scratch), "B", engine), list):
            with closing(Program(player)) as program:
                program.greet()


def _player(source: str, opponent: str, scratch: Path, name: str, engine: Engine | None) -> Path | list[str]:
    """Return a player's model file, or the command of a GTP program."""
    if source.startswith(GTP):
        with suppress(ValueError):
            # On Windows a backslash separates folders, and escapes nothing.
            line = source.removeprefix(GTP).replace("\\", "\\\\") if os.sep == "\\" else source.removeprefix(GTP)
            if command := shlex.split(line):
                echo(f"{name}: {shlex.join(command)}")
                return [os.path.expanduser(command[0]), *command[1:]]  # noqa: PTH111 - Path would drop ./
        raise InputError(f"{source}: is empty, or has an open quote. Write it as 'gtp:gnugo --mode gtp'.")
    if shutil.which(source.partition(" ")[0]) and not is_engine_file(absolute(source)) and not source.endswith(".ckpt"):
        raise InputError(f"{source}: is a program. Give it as {shlex.quote(GTP + source)}.")
    is_untrained = source == UNTRAINED and not absolute(source).exists()
    if is_untrained and opponent.startswith(GTP):
        raise InputError(f"{UNTRAINED}: takes its architecture from the other player. Give that one as a network.")
    return model_file(opponent if is_untrained else source, scratch, name, engine or Engine(), not is_untrained)


def _as_program(engine: Engine | None, match: Match, model: Path, scratch: str) -> list[str]:
    engine = engine or Engine()
    return [str(engine.program), *engine.gtp_arguments(model, match.gtp_settings(), Path(scratch))]
