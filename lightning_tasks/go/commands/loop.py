"""The self-play loop: self-play, shuffle, train, export and gate, in KataGo's folder layout.

Each stage can be redone after a kill, because its output appears by a rename and is skipped if it exists.
"""

import io
import math
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from tqdm import tqdm

from lightning_tasks.api.identity import Relocation, changes_since, is_fixed
from lightning_tasks.api.training import settings_to_train_with, train
from lightning_tasks.core import checks
from lightning_tasks.core.console import display_path, echo, transcript
from lightning_tasks.core.errors import InputError, Stopped
from lightning_tasks.core.files import reporting_write_errors
from lightning_tasks.core.locking import FolderLock
from lightning_tasks.datamodules.go.files import finished_children
from lightning_tasks.datamodules.go.shuffler import Shuffler
from lightning_tasks.datamodules.go.window import Listing, WindowRule
from lightning_tasks.go.commands.networks import engine_file_of, network_to_play, write_metadata
from lightning_tasks.go.engine.games import Match, Result
from lightning_tasks.go.engine.model_writer import engine_name, why_not_exportable, write_engine_file
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_record import LoopConfig, LoopRecord, result_of
from lightning_tasks.runtime.stop_requests import StopReason
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.storage.checkpoint_format import ENTRY
from lightning_tasks.storage.run_folder import RunFolder

_STAGES = ("selfplay", "shuffle", "train", "export", "gate")
_MODEL_FOLDERS = ("modelstobetested", "models", "rejectedmodels")
_TRAINING_NAME = "loop"
_START_NAME = "start"
_KEPT_SHUFFLES = 3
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
        self._clock = time.monotonic()

    def run(self) -> None:
        """Run up to the last generation, and then measure the best network against the first."""
        self._read_record()
        self._check_training()
        started = time.monotonic()
        with closing(FolderLock(self.base, "running a loop")), transcript() as log, _stopping_on_sigterm():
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
                if time.monotonic() - started >= self._seconds:
                    echo("Stopped by the time limit. Run the same command again to resume.")
                    self._name_results()
                    return
                self._do_stage()
            self._finish()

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
        self._gate()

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
        if best := self._best_model():
            os.utime(best / "model.bin.gz")  # the engine takes the newest file, and a copy may have lost the order
        self.config.play(self.engine, self.match, self.base)
        self.record.shuffles.append(f"{datetime.now(UTC):%Y%m%d-%H%M%S}")

    def _shuffle(self) -> str | None:
        shuffles = [self.base / "shuffleddata" / name for name in self.record.shuffles]
        if not shuffles[-1].exists():
            # The window grows as it does in KataGo's scripts.
            rule = WindowRule(min_rows=self.config.min_rows, expand_window_per_row=0.4, taper_window_exponent=0.65)
            window = rule.choose(Listing().files([self.base / "selfplay"]))
            if window.total_rows < self.config.min_rows:
                return "selfplay"
            keep = 2 * self.config.samples_per_generation
            shuffler = Shuffler(keep_target_rows=keep, num_processes=self.match.threads, val_fraction=0)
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
        with redirect_stdout(io.StringIO()):
            train(self._training_sources(), False, self.command)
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
        for candidate in self._models_in("modelstobetested"):
            entry = next((entry for entry in self.record.networks if entry["name"] == candidate.name), None)
            if entry is None:
                entry = self._judge(candidate)
                self.record.networks.append(entry)
                self._save()
                self.record.draw(self.base / "elo.png")
            with reporting_write_errors(candidate):
                candidate.rename(self.base / ("models" if entry["accepted"] else "rejectedmodels") / candidate.name)

    def _judge(self, candidate: Path) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": candidate.name, "accepted": True, "elo": 0.0}
        verdict = "the first network"
        if best := self._best_model():
            visits = self.config.gate_visits or self.config.visits
            result = self._play(candidate, best, self.config.gate_games, visits, "games.sgfs")
            base_elo = next((network["elo"] for network in self.record.networks if network["name"] == best.name), 0.0)
            is_accepted = self.config.accepts(result.score, has_start=self.record.start is not None)
            entry |= asdict(result) | {"accepted": is_accepted, "elo": base_elo + result.elo}
            outcome = "accepted" if entry["accepted"] else "rejected"
            verdict = f"scores {result.score:.0%} against the best, {outcome}, Elo {entry['elo']:+.0f}"
        entry["seconds"] = self.record.seconds + time.monotonic() - self._clock
        clock = tqdm.format_interval(entry["seconds"])
        out_of = f"/{self.config.last_generation}" if self.config.last_generation else ""
        echo(f"generation {self.record.generation}{out_of}  {clock}  {candidate.name}: {verdict}")
        return entry

    def _play(self, first: Path, second: Path, games: int, visits: int, name: str) -> Result:
        match, records = self.match.changed(games=games, visits=visits), self.base / "gatekeepersgf" / first.name / name
        return match.play(self.engine, first / "model.bin.gz", second / "model.bin.gz", records)

    def _finish(self) -> None:
        record, models = self.record, self._models_in("models")
        if not models:
            raise InputError(f"{self.base / 'models'}: holds no network any more. Start a loop in another folder.")
        first, best = models[0], models[-1]
        pairing = {"name": best.name, "opponent": first.name, "games": self.config.final_games}
        if first != best and self.config.final_games:
            if record.final_match is None or not pairing.items() <= record.final_match.items():
                result = self._play(best, first, self.config.final_games, self.config.visits, "against-first.sgfs")
                self._save()
                record.final_match = pairing | asdict(result) | {"elo": result.elo, "seconds": record.seconds}
                self._save()
            echo(f"The best network against the first: {result_of(record.final_match)}")
        record.draw(self.base / "elo.png")
        clock = tqdm.format_interval(record.seconds)
        echo(f"Finished {record.generation - 1} generations in {clock}. Raise --generations to continue.")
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
            "data.samples_per_epoch": self.config.samples_per_generation,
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
        if batch_size > min(self.config.min_rows, self.config.samples_per_generation):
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
