"""The LightningDataModule over KataGo's rows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_tasks.core import checks
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.cores import available_cores
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike, absolute
from lightning_tasks.datamodules.base import DataModule
from lightning_tasks.datamodules.go.batches import (
    Augmentation,
    EvaluationBatches,
    RowStream,
    TrainingBatches,
    as_tensors,
)
from lightning_tasks.datamodules.go.files import FoundFiles, files_below, find_files, holds_rows
from lightning_tasks.datamodules.go.live.batches import LiveBatches, LiveValidation
from lightning_tasks.datamodules.go.live.ledger import Ledger, LiveRules
from lightning_tasks.datamodules.go.live.watcher import ShuffleWatcher
from lightning_tasks.datamodules.go.row_set import NO_GAME, RowSet, refuse_mixed_sizes, refuse_other_edge
from lightning_tasks.datamodules.go.sgf.conversion import Converter
from lightning_tasks.datamodules.go.sgf.games import RULES
from lightning_tasks.datamodules.go.sgf.sources import holds_records, record_files
from lightning_tasks.datamodules.samples import SAMPLES
from lightning_tasks.datamodules.splits import no_test_data, unseen_items
from lightning_tasks.runtime.loader import ResumableLoader, is_on_cuda, training_batches

_LIVE_EPOCH = 1_000_000


@dataclass(frozen=True)
class _Source:
    rows: RowSet
    origin: str

    def __str__(self) -> str:
        return f"{len(self.rows):,} rows at {self.rows.edge}x{self.rows.edge} from {self.origin}"

    def without_games_of(self, other: "_Source", split: str, other_split: str) -> "_Source":
        games = self.rows.games()
        unseen = unseen_items(games, set(other.rows.games()) - {NO_GAME}, split, other_split, "games")
        return _Source(self.rows.without(set(games) - {games[index] for index in unseen}), self.origin)


class GoDataModule(DataModule):
    """KataGo's npz rows, from engines old and new. A batch is a dict of the file's arrays, still packed.

    Args:
        path: An npz file, a self-play folder, or a shuffler's output with train/ and val/; or SGF games, in a file, a
            folder or a zip. Default: the built-in 9x9 sample.
        val_path: Validation rows. Default: the val/ folder of ``path``, else ``val_fraction`` of its games.
        test_path: Rows for ``test``, which are neither trained on nor validated on.
        batch_size: Training rows per device.
        val_batch_size: The same for evaluation. Default: ``batch_size``.
        val_fraction: The fraction of games to hold out when there are no validation rows. 0 trains on all.
        val_max_rows: Validate on no more than the first so many rows.
        samples_per_epoch: The length of an epoch, over all devices. Default: one pass over the rows.
        shuffle: Draw a new order of files and rows for each pass. Otherwise they are served as stored.
        shuffle_rows: How many rows to hold in memory and mix. A file is held whole even if it has more.
        random_symmetry: Turn or mirror each training batch at random.
        history_masking: Hide some of the last five moves in about a tenth of the training rows.
        augment_validation: Do both to validation too, as KataGo does, with the same draws each time.
        pos_len: Refuse files whose tensors have another edge. Default: whatever the files have, or the largest
            board among SGF games.
        num_workers: Processes that read ahead. Each holds its own ``shuffle_rows``.
        seed: For the order and the augmentation. Default: that of ``seed_everything``.
        live: Follow a shuffler: train on the newest shuffle at ``path``, and wait when there is none. No rows are held
            out, and an epoch is 1,000,000 samples unless set. The arguments below need this.
        sub_epochs: Look for a new shuffle so many times in each epoch.
        bucket_per_new_row: Train on at most so many rows for each new self-play row, beyond a first epoch.
        bucket_size: The most rows that can be saved up in that way.
        stop_when_bucket_limited: End ``fit`` instead of waiting for the bucket to fill.
        max_samples_since_reload: Wait for a new shuffle after so many samples from one.
        no_repeat_files: Train on each shuffled file once at most.
        quit_if_no_data: End ``fit`` instead of waiting for a shuffle, or for unused files.
        max_training_samples: End ``fit`` at the first epoch's start at which so many samples have been trained on.
        randomize_val: Take the validation files in a new order each time, which matters with ``val_max_rows``.
        sleep_seconds_per_epoch: Pause between epochs.
        poll_seconds: How often to look again while waiting.
        player: Of SGF games, take only the moves of the player of this name.
        sgf_rules: For games that name none, such as chinese or japanese. Default: by their komi.
        cache_path: Where the rows of SGF games are kept. Default: runs/.sgf-rows.
    """

    neutral_settings = (
        *("num_workers", "test_path", "val_batch_size", "cache_path"),
        *("max_training_samples", "sleep_seconds_per_epoch", "poll_seconds"),
    )
    staged_settings = ("random_symmetry", "history_masking")

    def __init__(
        self,
        path: PathLike | None = None,
        val_path: PathLike | None = None,
        test_path: PathLike | None = None,
        batch_size: int = 64,
        val_fraction: float = 0.1,
        val_max_rows: int | None = None,
        samples_per_epoch: int | None = None,
        shuffle: bool = True,
        shuffle_rows: int = 50_000,
        random_symmetry: bool = True,
        history_masking: bool = True,
        augment_validation: bool = False,
        pos_len: int | None = None,
        num_workers: int = 0,
        seed: int | None = None,
        live: bool = False,
        sub_epochs: int = 1,
        bucket_per_new_row: float | None = None,
        bucket_size: float | None = None,
        stop_when_bucket_limited: bool = False,
        max_samples_since_reload: float | None = None,
        no_repeat_files: bool = False,
        quit_if_no_data: bool = False,
        max_training_samples: int | None = None,
        randomize_val: bool = False,
        sleep_seconds_per_epoch: float = 0.0,
        poll_seconds: float = 5.0,
        val_batch_size: int | None = None,
        player: str | None = None,
        sgf_rules: str | None = None,
        cache_path: PathLike | None = None,
    ) -> None:
        super().__init__(path, val_path, test_path, num_workers, seed)
        self.batch_size = checks.count("batch_size", batch_size)
        self.val_fraction = checks.number("val_fraction", val_fraction, at_least=0, at_most=0.9)
        self.val_max_rows = checks.optional_count("val_max_rows", val_max_rows)
        self.samples_per_epoch = checks.optional_count("samples_per_epoch", samples_per_epoch)
        self.shuffle, self.shuffle_rows = shuffle, checks.count("shuffle_rows", shuffle_rows)
        self.random_symmetry, self.history_masking = random_symmetry, history_masking
        self.augment_validation = augment_validation
        self.pos_len = checks.optional_count("pos_len", pos_len)
        self.val_batch_size = checks.optional_count("val_batch_size", val_batch_size)
        self.player = player
        self.sgf_rules = None if sgf_rules is None else checks.choice("sgf_rules", sgf_rules.lower(), RULES)
        self.cache_path = checks.optional_path("cache_path", cache_path) or absolute("runs/.sgf-rows")
        self._holds_out_games = self._reads_games = False
        self._window: tuple[int, int] | None = None
        self._sources: dict[str, _Source | None] = {}
        rules = LiveRules(
            self.samples_per_epoch or _LIVE_EPOCH,
            sub_epochs,
            bucket_per_new_row,
            bucket_size,
            stop_when_bucket_limited,
            max_samples_since_reload,
            no_repeat_files,
            quit_if_no_data,
            max_training_samples,
            randomize_val,
            sleep_seconds_per_epoch,
            poll_seconds,
        )
        self._live: LiveBatches | None = None
        if live and self.path is None:
            raise SettingError("path", "live needs the folder that a shuffler writes to.")
        if live and self.path is not None:
            self._live = LiveBatches(ShuffleWatcher(self.path), rules, self.batch_size, shuffle, self.pos_len)
        for name, default in asdict(LiveRules(rules.samples_per_epoch)).items():
            if not live and getattr(rules, name) != default:
                raise SettingError(name, "applies only when following a shuffler. Set live to true as well.")

    @property
    def window(self) -> tuple[int, int] | None:
        """The range of self-play rows that the training rows were drawn from."""
        return self._window if self._live is None else self._live.ledger.window

    @property
    def wants_checkpoint(self) -> bool:  # type: ignore[override]
        """Whether the next batch may have to be waited for."""
        if self._live is None or self.trainer is None:
            return False
        return self._live.at_end_of_sub_epoch or self.trainer.is_last_batch

    def setup(self, stage: str) -> None:
        """Find and check the files that a stage needs, once."""
        if stage in self._sources:
            return
        if stage == "fit" and self._live is not None:
            self._live.watcher.refuse_hopeless_path()
            self._sources[stage] = None
        elif stage == "predict":
            found = self._find("path", self._main_path)
            self._sources[stage] = self._source([*found.train, *found.val], self._main_path, with_targets=False)
        elif stage == "test" and self.test_path is not None:
            self._sources[stage] = self._without_seen_games(self._whole("test_path", self.test_path))
        elif stage == "test":
            raise no_test_data("Give other games or rows as data.test_path")
        elif stage == "validate" and self.val_path is not None:
            self._sources[stage] = self._whole("val_path", self.val_path)
        else:
            self._split_main_path()

    def check_input(self, stage: str, world_size: int = 1) -> str:
        self.setup(stage)
        if stage == "fit" and self._live is not None:
            self._live.look(world_size)
            return f"the shuffles at {display_path(self._live.watcher.path)}, as they come"
        source = self._required(stage)
        limit = "" if self.val_max_rows is None else f", up to {self.val_max_rows:,} of them"
        if stage != "fit":
            return f"{source}{limit if stage == 'validate' else ''}"
        training_batches(len(source.rows), self.batch_size, world_size)
        if self.samples_per_epoch is not None and self.samples_per_epoch < self.batch_size * world_size:
            raise SettingError("samples_per_epoch", f"give at least one batch, {self.batch_size * world_size:,}.")
        return f"{source}; validation on {self._sources['validate'] or 'nothing'}{limit}"

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused = {}
        if stage == "fit" and (self._live is not None or not self._holds_out_games):
            unused["val_fraction"] = "the validation rows come from val_path or from a val/ folder"
        if stage == "fit" and not self._reads_games:
            unused["sgf_rules"] = "the data has no SGF games"
        return unused

    def file_without(self, array: str, stage: str) -> Path | None:
        """A file that the stage reads and that lacks an array, if there is one."""
        self.setup(stage)
        if stage == "fit" and self._live is not None:
            shuffle = self._live.watcher.look()
            files = [] if shuffle is None else [*shuffle.train.values(), *shuffle.val]
            return next((file.path for file in files if array not in file.arrays), None)
        sources = [self._sources[name] for name in ((stage, "validate") if stage == "fit" else (stage,))]
        files = [file for source in sources if source is not None for file in source.rows.files]
        return next((file.path for file in files if array not in file.arrays), None)

    def example_batch(self, size: int) -> dict[str, Any] | None:
        """Rows spread over the start of the validation set, or of the training set if there is none."""
        if self._live is None:
            self.setup("validate")
            rows = (self._sources["validate"] or self._required("fit")).rows
        elif shuffle := self._live.watcher.look():
            file = next(iter(shuffle.val or shuffle.train.values()))
            rows = RowSet([file], [file.rows], shuffle.arrays)
        else:
            return None
        stream, span = RowStream(rows, self.shuffle_rows), min(len(rows), self.shuffle_rows)
        chosen = [
            stream.read(range(row, row + 1)) for row in sorted({(2 * n + 1) * span // (2 * size) for n in range(size)})
        ]
        return as_tensors({name: np.concatenate([row[name] for row in chosen]) for name in rows.arrays})

    def train_dataloader(self) -> ResumableLoader:
        augmentation = Augmentation(self._seed, self.random_symmetry, self.history_masking)
        if self._live is not None:
            self._live.augmentation = augmentation
            return ResumableLoader(self._attached(self._live), pin_memory=is_on_cuda(self.trainer))
        rows = self._required("fit").rows
        stream = RowStream(rows, self.shuffle_rows, self._seed if self.shuffle else None)
        return self._reading_ahead(
            TrainingBatches(stream, self.batch_size, self.samples_per_epoch or len(rows), augmentation)
        )

    def val_dataloader(self) -> Any:
        in_fit = not self._needs_validation_data
        if self._live is not None and self.val_path is None and in_fit:
            augmentation = Augmentation(self._seed, self.augment_validation, self.augment_validation)
            return LiveValidation(self._attached(self._live), self._evaluated_at_once, self.val_max_rows, augmentation)
        self.setup("validate")
        if self._sources["validate"] is None and in_fit:
            return []
        return self._evaluation_loader("validate", self.val_max_rows, self.augment_validation)

    def test_dataloader(self) -> ResumableLoader:
        return self._evaluation_loader("test", None, self.augment_validation)

    def predict_dataloader(self) -> ResumableLoader:
        return self._evaluation_loader("predict", None, augment=False)

    def state_dict(self) -> dict[str, Any]:
        if self._live is not None:
            return {"window": self.window, "ledger": asdict(self._live.ledger)}
        source = self._sources.get("fit")
        return {} if source is None else {"window": self.window, "training_rows": len(source.rows)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._live is not None:
            self._live.ledger = Ledger(**state_dict.get("ledger", {}))
        before, now = state_dict.get("training_rows"), self.state_dict().get("training_rows")
        if before and now and before != now:
            echo(f"The training data has changed, from {before:,} rows to {now:,}.")

    def take_over_katago_state(self, train_state: Mapping[str, Any]) -> None:
        """Go on with the train bucket and the used files of KataGo's trainer."""
        if self._live is not None:
            self._live.ledger = Ledger(
                window=(train_state.get("window_start_data_row_idx", 0), train_state.get("total_num_data_rows", 0)),
                inherited_paths=sorted(train_state.get("data_files_used", ())),
                bucket_level=train_state.get("train_bucket_level"),
                bucket_mark=train_state.get("train_bucket_level_at_row"),
            )

    @property
    def _main_path(self) -> Path:
        return self.path or SAMPLES / "go"

    @property
    def _evaluated_at_once(self) -> int:
        return self.val_batch_size or self.batch_size

    def _find(self, key: str, path: Path, is_for_training: bool = False) -> FoundFiles:
        """Rows win over games, as a self-play folder has both."""
        has_rows = holds_rows(path)
        records = record_files(path) if path.exists() and not has_rows else []
        if has_rows and (ignored := files_below(path, (".sgf",))):  # self-play's own records are .sgfs
            raise SettingError(
                key,
                f"{display_path(path)} holds both .npz rows, such as {display_path(find_files(key, path).train[0])}, "
                f"and {len(ignored):,} SGF files. Keep each kind in a folder of its own, and give one of them.",
            )
        if is_for_training and records:
            records = _without_held_out(records, [file for own in self._kept_apart for file in record_files(own)])
        if any(map(holds_records, records)):
            self._reads_games = True
            converter = Converter(self.pos_len, self.player, self.sgf_rules, available_cores())
            return find_files(key, converter.cached(records, self.cache_path))
        found = find_files(key, path)
        if self.player is not None and key == "path":
            raise SettingError("player", f"{display_path(path)} holds rows, which name no players. Give SGF games.")
        return found

    def _split_main_path(self) -> None:
        found = self._find("path", self._main_path, is_for_training=True)
        val = None if self.val_path is None else self._whole("val_path", self.val_path)
        held_out = [
            file for own in self._kept_apart for file in (files_below(own, (".npz",)) if own.is_dir() else [own])
        ]
        files = _without_held_out(found.train, held_out)
        train = self._source(files, self._main_path)
        self._window = found.window or (0, len(train.rows))
        self._holds_out_games = val is None and not found.val
        if val is not None and self.val_path != self.path:
            val = val.without_games_of(train, "val", "train")
        elif val is None and found.val:
            val = self._source(found.val, found.val[0].parent)
        elif val is None and self.val_fraction and self._live is None:
            kept, val_rows = train.rows.split_by_game(self.val_fraction)
            train = _Source(kept, train.origin)
            if val_rows is None:
                echo(f"All rows from {train.origin} are of one game, so none can be held out for validation.")
            else:
                val = _Source(val_rows, f"held-out games of {train.origin}")
        if val is not None:
            refuse_mixed_sizes([train.rows.files[0], val.rows.files[0]])
        self._sources |= {"fit": train, "validate": val}

    def _without_seen_games(self, test: _Source) -> _Source:
        """Scoring games that lie elsewhere does not need a run's data, which may be on another machine."""
        if self._live is not None or self.path == self.test_path:
            return test
        with suppress(InputError):
            self.setup("fit")
        for stage, split in (("fit", "train"), ("validate", "val")):
            if (seen := self._sources.get(stage)) is not None:
                test = test.without_games_of(seen, "test", split)
        return test

    def _whole(self, key: str, path: Path) -> _Source:
        found = self._find(key, path)
        return self._source(found.val or found.train, found.val[0].parent if found.val else path)

    def _source(self, files: list[Path], origin: Path, with_targets: bool = True) -> _Source:
        rows = RowSet.of(files, with_targets)
        refuse_other_edge(rows.files[0], self.pos_len)
        return _Source(rows, "the built-in sample" if origin == SAMPLES / "go" else display_path(origin))

    def _required(self, stage: str) -> _Source:
        self.setup(stage)
        if (source := self._sources[stage]) is None:
            raise InputError(f"{self._main_path}: has no validation rows. Give some as val_path.")
        return source

    def _evaluation_loader(self, stage: str, max_rows: int | None, augment: bool) -> ResumableLoader:
        rows = self._required(stage).rows
        stream, total = RowStream(rows, self.shuffle_rows), min(len(rows), max_rows or len(rows))
        return self._reading_ahead(
            EvaluationBatches(stream, self._evaluated_at_once, total, Augmentation(self._seed, augment, augment))
        )

    def _attached(self, live: LiveBatches) -> LiveBatches:
        if self.trainer is None:
            raise SettingError("live", "these batches are made together with a Trainer. Pass the DataModule to fit.")
        live.trainer = self.trainer
        return live


def _without_held_out(files: list[Path], held_out: list[Path]) -> list[Path]:
    resolved = {path.resolve() for path in held_out}
    if not (others := [path for path in files if path.resolve() not in resolved]):
        raise SettingError("path", "all of its files are validation or test data. Give others to train on.")
    return others
