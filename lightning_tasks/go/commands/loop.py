"""The self-play loop: self-play, shuffle, train, export and gate, in KataGo's folder layout.

Each stage can be redone after a kill, because its output appears by a rename and is skipped if it exists. The engine
plays the next generation's games during the other stages. Those are recorded nowhere, so after a kill they are played
again, and the rows that had been written are merely more data.
"""

import io
import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lightning_tasks.api.identity import Relocation, changes_since, is_fixed
from lightning_tasks.api.lightning_context import limited_threads
from lightning_tasks.api.training import settings_to_train_with, train
from lightning_tasks.core import checks
from lightning_tasks.core.console import display_path, echo, transcript
from lightning_tasks.core.errors import InputError, Stopped
from lightning_tasks.core.files import PathLike, reporting_write_errors
from lightning_tasks.core.locking import FolderLock
from lightning_tasks.datamodules.go.files import finished_children
from lightning_tasks.datamodules.go.shuffler import Shuffler
from lightning_tasks.datamodules.go.window import Listing, WindowRule
from lightning_tasks.go.commands.networks import (
    check_player,
    engine_file_of,
    network_to_play,
    play_match,
    write_metadata,
)
from lightning_tasks.go.engine.games import GTP, Match
from lightning_tasks.go.engine.model_writer import engine_name, why_not_exportable, write_engine_file
from lightning_tasks.go.engine.process import Engine, Running
from lightning_tasks.go.loop_config import LoopConfig
from lightning_tasks.go.loop_record import LoopRecord, result_of
from lightning_tasks.runtime.stop_requests import StopReason
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.storage.checkpoint_format import ENTRY
from lightning_tasks.storage.run_folder import RunFolder

_STAGES = ("selfplay", "shuffle", "train", "export", "gate")
_MODEL_FOLDERS = ("modelstobetested", "models", "rejectedmodels")
_TRAINING_NAME = "loop"
_START_NAME = "start"
_KEPT_SHUFFLES = 3
_CORES_PER_TRAINING_THREAD = 3  # the others are the engine's
_SET_BY_THE_LOOP = ("trainer.max_", "trainer.dev", "trainer.default_root", "name", "ckpt_path", "data.path")


@dataclass
class Loop:
    """The self-play loop in the folder ``base``."""

    base: Path
    engine: Engine
    config: LoopConfig
    match: Match  # the board, rules, komi and threads of all games
    record: LoopRecord  # the one to begin with if the folder has none yet
    settings: Sequence[tuple[str, str]]  # for training, on top of the recipe
    command: Sequence[str]  # for the training run's provenance

    def __post_init__(self) -> None:
        limit = self.config.time_limit
        self._seconds = math.inf if limit is None else checks.seconds("--time-limit", limit)
        self._training = RunFolder(self.base / "train" / _TRAINING_NAME)
        self._clock = self._started = time.monotonic()
        self._games_at_once = self.engine.games_at_once(self.match.threads)
        self._samples = self.config.samples_for(self._games_at_once)
        self._playing: Running | None = None

    def run(self) -> None:
        """Run up to the last generation or the time limit."""
        self._read_record()
        self._check_training()
        self._check_opponent()
        self._started = time.monotonic()
        lock = FolderLock(self.base, "running a loop")
        with closing(lock), transcript() as log, _stopping_on_sigterm(), ExitStack() as running:
            running.callback(self._stop_playing)
            self._read_record()  # again, now that nobody else can write it
            log.write_to(self.base / "log.txt")
            with reporting_write_errors(self.base):
                for name in (*_MODEL_FOLDERS, "selfplay", "shuffleddata", "torchmodels_toexport"):
                    (self.base / name).mkdir(exist_ok=True)
            self._save()
            self._accept_start()
            last = self.config.last_generation or math.inf
            if self.record.generation <= last:
                place = f"generation {self.record.generation}, stage {self.record.stage}"
                echo(f"{display_path(self.base)}: starting at {place}.")
            while self.record.generation <= last:
                if self._share_of_time >= 1:
                    echo("Stopped by the time limit. Run the same command again to resume.")
                    self._name_results()
                    return
                self._do_stage()
            self._finish()

    @property
    def _share_of_time(self) -> float:
        return (time.monotonic() - self._started) / self._seconds

    @property
    def _has_start(self) -> bool:
        return self.record.start is not None

    @property
    def _is_last(self) -> bool:
        return self.record.generation == self.config.last_generation

    @property
    def _is_measured(self) -> bool:
        return self.record.generation % self.config.match_every == 0

    def _read_record(self) -> None:
        self.record = LoopRecord.read(self.base / "loop.json") or self.record
        self.record.settings |= dict(self.settings)
        self.record.rules, self.record.komi = self.match.rules, self.match.komi

    def _accept_start(self) -> None:
        """Install the starting network, which plays the first games and is the first opponent at the gate."""
        if self.record.start is None or self._models_in("models"):
            return
        target = self.base / "modelstobetested" / _START_NAME / "model.bin.gz"
        contents = engine_file_of(network_to_play(self.record.start), _START_NAME)
        with reporting_write_errors(target):
            target.parent.mkdir(exist_ok=True)
            write_engine_file(contents, target)
        self._judge_candidates()

    def _do_stage(self) -> None:
        record = self.record
        following = getattr(self, f"_{record.stage}")() or _STAGES[(_STAGES.index(record.stage) + 1) % len(_STAGES)]
        if record.stage == _STAGES[-1]:
            record.generation += 1
        record.stage = following
        self._save()

    def _save(self) -> None:
        self.record.seconds += time.monotonic() - self._clock
        self._clock = time.monotonic()
        self.record.write(self.base / "loop.json")

    def _selfplay(self) -> None:
        """Await this generation's games, and start those of the next, so that the engine plays during the training."""
        self._playing = self._playing or self._start_playing(self.record.generation)
        self._playing.wait()
        self._playing = None
        self.record.shuffles.append(f"{datetime.now(UTC):%Y%m%d-%H%M%S}")
        if self._best_model() and not self._is_last:  # further random games would teach nothing
            self._playing = self._start_playing(self.record.generation + 1)

    def _start_playing(self, generation: int) -> Running:
        if best := self._best_model():
            os.utime(best / "model.bin.gz")  # the engine takes the newest file, and a copy may have lost the order
        match, size = self.match, self.match.board_size
        if not self._has_start and (small := self.config.board_for(generation, size, self._share_of_time)) < size:
            match = match.changed(board_size=small, komi=None)
        self_play = self.config.self_play(generation, self._games_at_once, self._has_start)
        playing = self_play.start(self.engine, match, self.base, pos_len=size)
        playing.give_way()
        return playing

    def _stop_playing(self) -> None:
        if self._playing is not None:
            self._playing.close()

    def _shuffle(self) -> str | None:
        shuffles = [self.base / "shuffleddata" / name for name in self.record.shuffles]
        if not shuffles[-1].exists():
            # The window grows faster than in KataGo's scripts, because it begins far smaller.
            rule = WindowRule(min_rows=self.config.min_rows, expand_window_per_row=0.4, taper_window_exponent=0.85)
            window = rule.choose(Listing().files([self.base / "selfplay"]))
            if window.total_rows < self.config.min_rows:
                return "selfplay"
            shuffler = Shuffler(keep_target_rows=self._samples, num_processes=self.match.threads, val_fraction=0)
            shuffler.write(window, shuffles[-1])
        for old in set(shuffles[:-_KEPT_SHUFFLES]) - {shuffles[-1]}:
            shutil.rmtree(old, ignore_errors=True)
        del self.record.shuffles[:-_KEPT_SHUFFLES]
        newest = self._training.checkpoints.newest()
        self.record.last_epoch = 1 + (0 if newest is None else newest[1][ENTRY]["epochs_done"])
        return None

    def _train(self) -> str | None:
        if not (self.base / "shuffleddata" / self.record.shuffles[-1]).exists():
            return "shuffle"
        # Its own lines go to its own log.
        with redirect_stdout(io.StringIO()), limited_threads(max(self.match.threads // _CORES_PER_TRAINING_THREAD, 1)):
            train(self._training_sources(), False, self.command, closes=self._is_last or self._is_measured)
        return None

    def _export(self) -> None:
        for source in sorted(finished_children(self.base / "torchmodels_toexport"), key=lambda p: p.stat().st_mtime):
            if not any((self.base / folder / source.name).exists() for folder in _MODEL_FOLDERS):
                saved = network_to_play(source)
                with reporting_write_errors(source):
                    write_engine_file(engine_file_of(saved, engine_name(source.name)), source / "model.bin.gz")
                    write_metadata(saved, source)
                    source.rename(self.base / "modelstobetested" / source.name)
            shutil.rmtree(source, ignore_errors=True)

    def _gate(self) -> None:
        self._judge_candidates()
        if self._is_measured and not self._is_last:
            self._measure(self.record.generation, self.config.match_games)

    def _judge_candidates(self) -> None:
        for candidate in self._models_in("modelstobetested"):
            entry = next((entry for entry in self.record.networks if entry["name"] == candidate.name), None)
            if entry is None:
                entry = self._judge(candidate)
                self.record.networks.append(entry)
                self._save()
            with reporting_write_errors(candidate):
                candidate.rename(self.base / ("models" if entry["accepted"] else "rejectedmodels") / candidate.name)

    def _judge(self, candidate: Path) -> dict[str, Any]:
        config, generation = self.config, self.record.generation
        entry: dict[str, Any] = {"name": candidate.name, "accepted": True}
        verdict = ""
        if (best := self._best_model()) and (games := config.games_at_gate(self._has_start)):
            visits = config.gate_visits or config.self_play(generation, self._games_at_once, self._has_start).visits
            records = self.base / "gatekeepersgf" / candidate.name / "games.sgfs"
            players = candidate / "model.bin.gz", best / "model.bin.gz"
            result = self.match.changed(games=games, visits=visits).play(self.engine, *players, records)
            entry |= asdict(result) | {"accepted": config.accepts(result.score, self._has_start)}
            verdict = f": scores {result.score:.0%} against the best, {'accepted' if entry['accepted'] else 'rejected'}"
        entry["seconds"] = self.record.seconds + time.monotonic() - self._clock
        clock = tqdm.format_interval(entry["seconds"])
        out_of = f"/{config.last_generation}" if config.last_generation else ""
        echo(f"generation {generation}{out_of}  {clock}  {candidate.name}{verdict}")
        return entry

    def _measure(self, generation: int, games: int) -> None:
        """Play the best network against its fixed opponent for the curve, unless that match has been played."""
        best, (name, opponent) = self._best_model(), self._opponent(generation)
        if best is None or opponent is None or opponent == best or not games:
            return
        pairing = {"name": best.name, "opponent": name, "games": games}
        entry = next((entry for entry in self.record.matches if pairing.items() <= entry.items()), None)
        if entry is None:
            self._save()
            match = self.match.changed(games=games, visits=self.config.match_visits)
            with redirect_stdout(io.StringIO()):
                result = play_match(self.engine, match, best, opponent, self.base / "matches")
            entry = pairing | asdict(result) | {"visits": match.visits, "seconds": self.record.seconds}
            self.record.matches.append(entry)
            self._save()
        self.record.draw(self.base / "elo.png")
        echo(f"Against {name}: {result_of(entry)}")

    def _opponent(self, generation: int) -> tuple[str, PathLike | None]:
        """Return the name and the player of a generation's opponent for the curve."""
        if (given := self.config.opponent) is not None:
            return given, given
        known = 1 if self._has_start else self.config.opponent_generation(generation)
        later = {network["name"] for network in self.record.networks[known:]}
        earlier = [model for model in self._models_in("models") if model.name not in later]
        return (earlier[-1].name, earlier[-1]) if earlier else ("", None)

    def _finish(self) -> None:
        if not self._best_model():
            raise InputError(f"{self.base / 'models'}: holds no network any more. Start a loop in another folder.")
        self._measure(self.record.generation - 1, self.config.final_games)
        clock = tqdm.format_interval(self.record.seconds)
        echo(f"Finished {self.record.generation - 1} generations in {clock}. Raise --generations to continue.")
        self._name_results()

    def _name_results(self) -> None:
        if best := self._best_model():
            echo(f"Network: {display_path(best / 'model.bin.gz')}")
        if (figure := self.base / "elo.png").exists():
            echo(f"Figure: {display_path(figure)}")

    def _best_model(self) -> Path | None:
        models = self._models_in("models")
        return models[-1] if models else None

    def _models_in(self, folder: str) -> list[Path]:
        """Return a folder's networks, oldest first. Those from before the loop are ordered by their files' times."""
        places = {network["name"]: place for place, network in enumerate(self.record.networks)}
        models = [path for path in finished_children(self.base / folder) if (path / "model.bin.gz").is_file()]
        return sorted(models, key=lambda path: (places.get(path.name, -1), (path / "model.bin.gz").stat().st_mtime))

    def _training_sources(self) -> ConfigSources:
        exports = {"folder": self.base / "torchmodels_toexport", "prefix": _TRAINING_NAME}
        settings = {
            "data.path": self.base / "shuffleddata",
            "data.live": True,
            "data.samples_per_epoch": self._samples,
            "trainer.default_root_dir": self._training.path,
            "trainer.max_epochs": self.record.last_epoch,
            "trainer.devices": 1,  # further ranks would each run the whole loop
            "trainer.callbacks": [
                {"class_path": "lightning_tasks.go.KataGoExports", "init_args": exports},
                {"class_path": "lightning_tasks.go.KataGoFolder"},
            ],
            "checkpoint.monitor": None,
        }
        if self.record.start is not None:
            settings["model.init_from"] = self.record.start
        return ConfigSources.of([self.record.recipe], [*settings.items(), *self.record.settings.items()])

    def _check_opponent(self) -> None:
        if (opponent := self.config.opponent) is None:
            return
        if opponent.startswith(GTP) and self.match.rules is not None:
            raise InputError("--opponent: a program is played only under the default rules. Give a network.")
        with redirect_stdout(io.StringIO()):
            check_player(self.engine, opponent)

    def _check_training(self) -> None:
        """Refuse now what training or the export would refuse only after games have been played."""
        for key, _ in self.settings:
            if key.startswith(_SET_BY_THE_LOOP):
                raise InputError(f"--{key}: the loop sets this itself. Leave it out.")
            if self.record.start is not None and key.startswith(("model.kind", "model.init_from")):
                raise InputError(f"--{key}: this loop's network is that of --from. Leave it out.")
        with redirect_stdout(io.StringIO()):
            settings, _ = settings_to_train_with(self._training_sources(), fresh=False)
        settings.build_callbacks()
        batch_size = settings.build("data").batch_size
        if batch_size > min(self.config.min_rows, self._samples):
            raise InputError(f"--min-rows and --samples-per-generation must be at least data.batch_size, {batch_size}.")
        if newest := self._training.checkpoints.newest():
            for change in changes_since(newest[1][ENTRY]["config"], settings, Relocation.of(self._training)):
                if is_fixed(change.key, settings):
                    raise InputError(f"{change}, which this loop cannot resume with. Choose another folder.")
            return
        network = settings.build("model").network
        problem = "self-play rows have no metadata" if network.metadata_encoder else why_not_exportable(network.arch)
        if problem := problem or ("the engine has no ffng block" if network.arch.has_plain_ffn else None):
            raise InputError(f"model.kind: the loop cannot use this network: {problem}. Choose another.")
        if network.arch.needs_engine_117:
            self.engine.require_117("model.kind: this network")


@contextmanager
def _stopping_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that the engine is ended and scratch files are removed."""

    def stop(*_: Any) -> None:
        raise Stopped(StopReason.SIGTERM.exit_status)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    except (Stopped, KeyboardInterrupt):
        echo("Stopped. Run the same command again to resume.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
