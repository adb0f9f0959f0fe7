"""The LightningDataModule over KataGo's rows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from lightning_tasks.core.config import takes
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import absolute
from lightning_tasks.core.machine import available_cores
from lightning_tasks.datamodules.base import BuiltInDataModule
from lightning_tasks.datamodules.go.arrays import GLOBAL_TARGETS, INPUT_ARRAYS, METADATA
from lightning_tasks.datamodules.go.batches import Augmentation, EvaluationBatches, RowStream, TrainingBatches
from lightning_tasks.datamodules.go.config import GoDataConfig
from lightning_tasks.datamodules.go.files import FoundFiles, files_below, find_files, holds_rows
from lightning_tasks.datamodules.go.live.batches import LiveBatches, LiveValidation
from lightning_tasks.datamodules.go.live.shuffles import Ledger, ShuffleWatcher
from lightning_tasks.datamodules.go.own_positions import planned_positions
from lightning_tasks.datamodules.go.row_file import NO_GAME, RowFile, RowSet, refuse_mixed_sizes, refuse_other_edge
from lightning_tasks.datamodules.go.sgf.conversion import Converter
from lightning_tasks.datamodules.go.sgf.records import count_records, record_files
from lightning_tasks.datamodules.go.spec import GoRequirements, GoSpec
from lightning_tasks.datamodules.go.teaching import TeacherCache
from lightning_tasks.datamodules.samples import SAMPLES
from lightning_tasks.datamodules.splits import no_test_data, unseen_items
from lightning_tasks.runtime.loader import Batches, ResumableLoader, is_on_cuda, training_batches

_OWN_BOARD = 9
_EXAMPLE_ROWS = 2000  # of files that may have to be made first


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


class GoDataModule(BuiltInDataModule):
    """Serves KataGo's .npz rows, rows from SGF games, or a teacher's positions. A batch is a dict of packed arrays."""

    config: GoDataConfig

    @takes(GoDataConfig)
    def __init__(self, config: GoDataConfig) -> None:
        super().__init__(config)
        self._holds_out_games = self._reads_games = False
        self._needs = GoRequirements()
        self._window: tuple[int, int] | None = None
        self._sources: dict[str, _Source | None] = {}
        self._live = LiveBatches(ShuffleWatcher(self._main_path), config) if config.live else None

    @property
    def window(self) -> tuple[int, int] | None:
        """The range of self-play rows that the training rows were drawn from."""
        return self._window if self._live is None else self._live.ledger.window

    @property
    def wants_checkpoint(self) -> bool | None:  # type: ignore[override]
        """Whether the next batch may have to be waited for, or None if the data is not live."""
        if self._live is None or self.trainer is None:
            return None
        return self._live.at_end_of_sub_epoch or self.trainer.is_last_batch

    def setup(self, stage: str) -> None:
        """Find and check the files that a stage needs, once."""
        if stage in self._sources:
            return
        if stage == "fit" and self._live is not None:
            self._live.watcher.refuse_hopeless_path()
            self._sources[stage] = None
        elif stage == "predict":
            self._sources[stage] = self._games("path", self._main_path, with_targets=False) or self._all_inputs()
        elif stage == "test" and self.config.test_path is not None:
            self._sources[stage] = self._without_seen_games(self._whole("test_path", self.config.test_path))
        elif stage == "test":
            raise no_test_data("Give other games or rows as data.test_path")
        elif stage == "validate" and self.config.val_path is not None and self.config.fold is None:
            self._sources[stage] = self._whole("val_path", self.config.val_path)
        elif self.config.positions is None or self._teaching is not None:  # or data_spec may yet bring the teacher
            self._split_main_path()

    def check_input(self, stage: str, world_size: int = 1) -> str:
        self.setup(stage)
        if stage == "fit" and self._live is not None:
            self._live.look(world_size)
            return f"the shuffles at {display_path(self._live.watcher.path)}, as they come"
        source = self._required(stage)
        limit = "" if self.config.val_max_rows is None else f", up to {self.config.val_max_rows:,} of them"
        if stage != "fit":
            return f"{source}{limit if stage == 'validate' else ''}"
        training_batches(len(source.rows), self.config.batch_size, world_size)
        epoch, batch = self.config.samples_per_epoch, self.config.batch_size * world_size
        if epoch is not None and epoch < batch:
            raise SettingError("samples_per_epoch", f"give at least one batch, {batch:,}.")
        return f"{source}; validation on {self._sources['validate'] or 'nothing'}{limit}"

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused = super().unused_settings(stage)
        if stage == "fit" and (self._live is not None or not self._holds_out_games):
            unused.setdefault("val_fraction", "the validation rows come from val_path or from a val/ folder")
        if stage == "fit" and not self._reads_games:
            unused["sgf_rules"] = "the data has no SGF games"
        return unused

    def data_spec(self, stage: str, required: Any = None) -> GoSpec:
        """Describe the rows that a stage reads. ``required`` is the task's ``GoRequirements``, if it has any."""
        needs = required if isinstance(required, GoRequirements) else GoRequirements()
        if self.config.positions is not None and needs.teacher is not self._needs.teacher:
            self._sources.clear()
        self._needs, arrays = needs, needs.arrays
        if needs.teacher is not None and stage != "predict" and (stage == "fit" or not needs.reads_targets):
            arrays |= {*needs.teacher.input_arrays}
        if self.config.positions is not None and stage == "fit" and needs.reads_targets:
            raise SettingError("positions", "have no targets but a teacher's. Give model.teacher, or a path instead.")
        if self.config.positions is not None and stage == "fit" and METADATA in arrays:
            raise SettingError("path", "a teacher's own positions have no metadata. For a -meta network, give games.")
        self.setup(stage)
        files_without: dict[str, str] = {}
        for file in reversed(self._files_of(stage)) if arrays else ():
            files_without |= dict.fromkeys(arrays.difference(file.arrays), display_path(file.path))
        return GoSpec(is_sample=self.config.path is None and self.config.positions is None, files_without=files_without)

    def example_batch(self, size: int) -> dict[str, Any] | None:
        """Return rows from the start of the validation set, or of the training set if there is none."""
        if self._live is None:
            self.setup("validate")
            rows = (self._sources.get("validate") or self._required("fit")).rows
        elif shuffle := self._live.watcher.look():
            file = next(iter(shuffle.val or shuffle.train.values()))
            rows = RowSet([file], [file.rows], shuffle.arrays)
        else:
            return None
        rows = rows.first(_EXAMPLE_ROWS) if rows.files[0].is_planned else rows
        return RowStream(rows, self.config.shuffle_rows).examples(size)

    def train_dataloader(self) -> ResumableLoader:
        augmentation = Augmentation(self._seed, self.config.random_symmetry, self.config.history_masking)
        if self._live is not None:
            self._live.augmentation, self._live.batch_size = augmentation, self.config.batch_size
            return ResumableLoader(self._attached(self._live), pin_memory=is_on_cuda(self.trainer))
        rows = self._served(self._required("fit").rows, is_taught=True)
        stream = self._stream(rows, self._seed if self.config.shuffle else None)
        epoch_rows = self.config.samples_per_epoch or len(rows)
        arguments = (stream, self.config.batch_size, epoch_rows, augmentation)
        if self._root_device.type != "cpu" and not self.config.num_workers and stream.fits_on_device():
            return ResumableLoader(TrainingBatches(*arguments, self._root_device))
        return self._loader(TrainingBatches(*arguments), rows)

    def val_dataloader(self) -> Any:
        in_fit = not self._needs_validation_data
        if self._live is not None and self.config.val_path is None and in_fit:
            augmentation = Augmentation(self._seed, self.config.augment_validation, self.config.augment_validation)
            return LiveValidation(self._attached(self._live), augmentation)
        self.setup("validate")
        if self._sources.get("validate") is None and in_fit:
            return []
        return self._evaluation_loader("validate", self.config.val_max_rows, self.config.augment_validation)

    def test_dataloader(self) -> ResumableLoader:
        return self._evaluation_loader("test", None, self.config.augment_validation)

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
        """Resume with the train bucket and the used files of KataGo's trainer."""
        if self._live is not None:
            self._live.ledger = Ledger(
                window=(train_state.get("window_start_data_row_idx", 0), train_state.get("total_num_data_rows", 0)),
                inherited_paths=sorted(train_state.get("data_files_used", ())),
                bucket_level=train_state.get("train_bucket_level"),
                bucket_mark=train_state.get("train_bucket_level_at_row"),
            )

    @property
    def _main_path(self) -> Path:
        return self.config.path or SAMPLES / "go"

    @property
    def _cache(self) -> Path:
        return self.config.cache_path or absolute("runs/.go-cache")

    @property
    def _teaching(self) -> TeacherCache | None:
        return None if self._needs.teacher is None else TeacherCache(self._needs.teacher, self._cache)

    def _files_of(self, stage: str) -> list[RowFile]:
        if stage == "fit" and self._live is not None:
            shuffle = self._live.watcher.look()
            return [] if shuffle is None else [*shuffle.train.values(), *shuffle.val]
        sources = [self._sources.get(name) for name in (("fit", "validate") if stage == "fit" else (stage,))]
        return [file for source in sources if source is not None for file in source.rows.files]

    def _games(self, key: str, path: Path, is_for_training: bool = False, with_targets: bool = True) -> _Source | None:
        """Return the rows of the SGF games at a path, if it holds any. Rows win, since self-play writes both."""
        has_rows = holds_rows(path)
        records = record_files(path) if path.exists() and not has_rows else []
        if has_rows and (ignored := files_below(path, (".sgf",))):  # self-play's own records are .sgfs
            raise SettingError(
                key,
                f"{display_path(path)} holds both .npz rows, such as {display_path(find_files(key, path).train[0])}, "
                f"and {len(ignored):,} SGF files. Keep each kind in a folder of its own, and give one of them.",
            )
        if is_for_training and records:
            records = _without_held_out(records, [file for apart in self._kept_apart for file in record_files(apart)])
        if not any(map(count_records, records)):
            return None
        self._reads_games, config = True, self.config
        converter = Converter().changed(pos_len=config.pos_len, player=config.player, rules=config.sgf_rules)
        plan = partial(converter.planned, records, self._cache, in_order=not with_targets)
        files = self._loaded_once(("games", *records, with_targets), plan)
        return _Source(RowSet.of_planned(files, with_targets), display_path(path))

    def _find(self, key: str, path: Path) -> FoundFiles:
        found = find_files(key, path)
        if self.config.player is not None and key == "path":
            raise SettingError("player", f"{display_path(path)} holds rows, which name no players. Give SGF games.")
        return found

    def _all_inputs(self) -> _Source:
        found = self._find("path", self._main_path)
        return self._source([*found.train, *found.val], self._main_path, with_targets=False)

    def _main_source(self) -> tuple[_Source, FoundFiles]:
        """Return the rows to train on before any are held out, and what was found beside them."""
        if self.config.positions is not None and (teaching := self._teaching) is not None:
            files = planned_positions(teaching, self.config.positions, self.config.pos_len or _OWN_BOARD, self._seed)
            return _Source(RowSet.of_planned(files), "the teacher's own play"), FoundFiles([])
        if games := self._games("path", self._main_path, is_for_training=True):
            return games, FoundFiles([])
        found = self._find("path", self._main_path)
        held_out = [file for apart in self._kept_apart for file in (files_below(apart) if apart.is_dir() else [apart])]
        return self._source(_without_held_out(found.train, held_out), self._main_path), found

    def _split_main_path(self) -> None:
        train, found = self._main_source()
        val = None if self.config.val_path is None else self._whole("val_path", self.config.val_path)
        first_file = train.rows.files[0].path  # which tells one teacher's positions from another's
        self._window = found.window or (0, len(train.rows))
        self._holds_out_games = val is None and not found.val
        if (fold := self.config.held_out_fold) is not None:
            kept, rows = self._loaded_once(("fold", fold), partial(train.rows.split_into_folds, *fold), first_file)
            train, val = _Source(kept, train.origin), _Source(rows, f"held-out games of {train.origin}")
        elif val is not None and self.config.val_path != self.config.path:
            val = val.without_games_of(train, "val", "train")
        elif val is None and found.val:
            val = self._source(found.val, found.val[0].parent)
        elif val is None and self.config.val_fraction and self._live is None and not self.config.folds:
            split = partial(train.rows.split_by_game, self.config.val_fraction)
            kept, val_rows = self._loaded_once("split", split, first_file)
            train = _Source(kept, train.origin)
            if val_rows is None:
                echo(f"All rows from {train.origin} are of one game, so none can be held out for validation.")
            else:
                val = _Source(val_rows, f"held-out games of {train.origin}")
        if val is not None:
            refuse_mixed_sizes([train.rows.files[0], val.rows.files[0]])
        self._sources |= {"fit": train, "validate": val}

    def _without_seen_games(self, test: _Source) -> _Source:
        """Leave out the test games that were trained or validated on, if the run's data is still at hand."""
        if self._live is not None or self.config.path == self.config.test_path:
            return test
        with suppress(InputError):
            self.setup("fit")
        for stage, split in (("fit", "train"), ("validate", "val")):
            if (seen := self._sources.get(stage)) is not None:
                test = test.without_games_of(seen, "test", split)
        return test

    def _whole(self, key: str, path: Path) -> _Source:
        if games := self._games(key, path):
            return games
        found = self._find(key, path)
        return self._source(found.val or found.train, found.val[0].parent if found.val else path)

    def _source(self, files: list[Path], origin: Path, with_targets: bool = True) -> _Source:
        rows = self._loaded_once((*files, with_targets), partial(RowSet.of, files, with_targets))
        refuse_other_edge(rows.files[0], self.config.pos_len)
        return _Source(rows, "the built-in sample" if origin == SAMPLES / "go" else display_path(origin))

    def _required(self, stage: str) -> _Source:
        self.setup(stage)
        if stage not in self._sources:
            raise SettingError("positions", "are made and scored by model.teacher. Without it, give rows as val_path.")
        if (source := self._sources[stage]) is None:
            raise InputError(f"{self._main_path}: has no validation rows. Give some as val_path.")
        return source

    def _evaluation_loader(self, stage: str, max_rows: int | None, augment: bool) -> ResumableLoader:
        rows = self._required(stage).rows
        rows = self._served(rows.first(max_rows or len(rows)), stage != "predict" and not self._needs.reads_targets)
        size, augmentation = self.config.evaluation_batch_size, Augmentation(self._seed, augment, augment)
        return self._loader(EvaluationBatches(self._stream(rows), size, len(rows), augmentation), rows)

    def _served(self, rows: RowSet, is_taught: bool) -> RowSet:
        """Add any teacher's outputs to the rows, and leave out the targets if the task reads only those."""
        if not is_taught:
            return rows
        kept = rows.arrays if self._needs.reads_targets else (*INPUT_ARRAYS, METADATA, GLOBAL_TARGETS)
        return replace(rows, arrays=tuple(name for name in rows.arrays if name in kept), teaching=self._teaching)

    def _stream(self, rows: RowSet, seed: int | None = None) -> RowStream:
        """Return a stream whose games are converted ahead on this rank's spare cores."""
        are_games = rows.files[0].is_planned and METADATA in rows.files[0].arrays
        cores = available_cores() // (1 if self.trainer is None else self.trainer.num_devices)
        return RowStream(rows, self.config.shuffle_rows, seed, helpers=max(cores - 1, 0) if are_games else 0)

    def _loader(self, batches: Batches, rows: RowSet) -> ResumableLoader:
        if rows.teaching is None:
            return self._reading_ahead(batches)
        return ResumableLoader(batches, pin_memory=is_on_cuda(self.trainer))  # a worker could not use the device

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
