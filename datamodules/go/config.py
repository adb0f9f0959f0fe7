"""The settings of ``GoDataModule``."""

from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.config import (
    BATCH,
    CACHE,
    COMMON,
    DURATION,
    NEUTRAL,
    STAGED,
    TRAINING,
    VALIDATION,
    Config,
    FoldedDataConfig,
    setting,
)
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.go.arrays import MAX_EDGE, MIN_EDGE
from lightning_tasks.datamodules.go.sgf.rules import RULES

_LIVE_EPOCH = 1_000_000


class _RowSettings(FoldedDataConfig):
    """The settings that say which rows are served, and how."""

    path: Path | None = setting(None, COMMON, VALIDATION)
    """KataGo's .npz rows or SGF games, as a file or a folder. It may be a self-play folder, a shuffler's output with
    train/ and val/, or a zip of SGF games. The default is the built-in 9x9 sample."""
    val_path: Path | None = setting(None, COMMON, VALIDATION)
    """The validation rows or games. The default is the val/ folder of ``path``, or else ``val_fraction`` of its
    games."""
    test_path: Path | None = setting(None, NEUTRAL)
    """The rows or games that ``test`` scores. They are left out of training and validation."""
    batch_size: int = setting(64, COMMON, BATCH, at_least=1)
    """The number of training rows in a batch, per device."""
    val_fraction: float = setting(0.1, COMMON, VALIDATION, at_least=0, at_most=0.9)
    """The fraction of games to hold out if there are no validation rows. With 0, all games are trained on."""
    val_max_rows: int | None = setting(None, VALIDATION, at_least=1)
    """Validate on the first N rows only."""
    samples_per_epoch: int | None = setting(None, COMMON, TRAINING, at_least=1)
    """The length of an epoch in rows, over all devices. The default is one pass, or 1,000,000 rows with ``live``."""
    shuffle: bool = setting(True, TRAINING)
    """Draw a new order of files and rows for each pass. Otherwise the rows are served as they are stored."""
    shuffle_rows: int = setting(50_000, at_least=1)
    """The number of rows to hold in memory and mix. A file with more rows is still held whole."""
    random_symmetry: bool = setting(True, STAGED, TRAINING)
    """Rotate or mirror each training batch at random."""
    history_masking: bool = setting(True, STAGED, TRAINING)
    """Hide some of the last five moves in about a tenth of the training rows."""
    augment_validation: bool = setting(False)
    """Apply symmetries and history masking in validation too, as KataGo does, with the same draws each time."""
    pos_len: int | None = setting(None, at_least=1)
    """The edge length of the board tensors; files with another one are refused. The default is that of the files, or
    the largest board among SGF games. A teacher makes its ``positions`` on a board of this size, by default 9."""
    num_workers: int = setting(0, NEUTRAL, at_least=0)
    """The number of processes that read ahead. Each holds its own ``shuffle_rows`` rows. With a teacher there
    are none."""
    seed: int | None = setting(None, at_least=0)
    """The seed of the order and the augmentation. The default is that of ``seed_everything``."""
    live: bool = setting(False)
    """Follow a shuffler: train on the newest shuffle at ``path``, and wait while there is none. No games are held
    out."""


class _LiveSettings(Config):
    """The settings that apply only with ``live``."""

    sub_epochs: int = setting(1, TRAINING, at_least=1)
    """With live data, look for a new shuffle N times in each epoch."""
    bucket_per_new_row: float | None = setting(None, TRAINING, above=0)
    """With live data, train on at most this many rows for each new self-play row, after a first epoch."""
    bucket_size: float | None = setting(None, TRAINING, above=0)
    """With live data, the largest number of rows that the train bucket can save up."""
    stop_when_bucket_limited: bool = setting(False, TRAINING)
    """With live data, end training instead of waiting for the train bucket to fill."""
    max_samples_since_reload: float | None = setting(None, TRAINING, above=0)
    """With live data, wait for a new shuffle after training on this many samples from one."""
    no_repeat_files: bool = setting(False, TRAINING)
    """With live data, train on each shuffled file at most once."""
    quit_if_no_data: bool = setting(False, TRAINING)
    """With live data, end training instead of waiting for a shuffle or for unused files."""
    max_training_samples: int | None = setting(None, NEUTRAL, TRAINING, at_least=0)
    """With live data, begin no further epoch once this many samples have been trained on."""
    randomize_val: bool = setting(False, TRAINING)
    """With live data, take the validation files in a new order each time, which matters with ``val_max_rows``."""
    sleep_seconds_per_epoch: float = setting(0.0, NEUTRAL, TRAINING, at_least=0)
    """With live data, the seconds to pause between epochs."""
    poll_seconds: float = setting(5.0, NEUTRAL, TRAINING, above=0)
    """With live data, the seconds between two looks for a shuffle while waiting."""


class GoDataConfig(_LiveSettings, _RowSettings):
    """Where KataGo's rows or SGF games come from, and how they are served."""

    val_batch_size: int | None = setting(None, NEUTRAL, BATCH, at_least=1)
    """The number of rows in an evaluation batch, per device. The default is ``batch_size``."""
    player: str | None = setting(None, COMMON)
    """Take only this player's moves from SGF games."""
    sgf_rules: str | None = setting(None)
    """The rules for SGF games that name none, such as chinese or japanese. By default their komi decides."""
    cache_path: Path | None = setting(None, NEUTRAL, CACHE)
    """The folder that keeps the rows converted from SGF games, and a teacher's outputs and positions. The default is
    runs/.go-cache."""
    positions: int | None = setting(None, VALIDATION, DURATION, at_least=2, at_most=10**9)
    """In place of ``path``, the number of positions that model.teacher makes by playing itself."""

    def check(self) -> None:
        super().check()
        if self.sgf_rules is not None:
            checks.choice("sgf_rules", self.sgf_rules.lower(), RULES)
        if self.live and self.path is None:
            raise SettingError("path", "live needs the folder that a shuffler writes to.")
        if self.positions is not None and self.path is not None:
            raise SettingError("positions", "are made only where there is no path. Leave one of them out.")
        if self.positions is not None and self.pos_len is not None:
            checks.count("pos_len", self.pos_len, at_least=MIN_EDGE, at_most=MAX_EDGE)
        if self.live and self.folds:
            raise SettingError("folds", "live data keeps changing, and cannot be split. Leave one of them out.")
        for name, default in _LiveSettings():
            if not self.live and getattr(self, name) != default:
                raise SettingError(name, "applies only when following a shuffler. Set live to true as well.")

    @property
    def has_changing_files(self) -> bool:
        return self.live

    @property
    def live_epoch(self) -> int:
        """The length of an epoch with live data, in rows over all devices."""
        return self.samples_per_epoch or _LIVE_EPOCH

    @property
    def evaluation_batch_size(self) -> int:
        return self.val_batch_size or self.batch_size
