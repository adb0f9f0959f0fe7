"""Where training in a KataGo folder starts: from our own run in it, or from what KataGo's trainer left."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_tasks.core.config import FIXED
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.config import GoConfig
from lightning_tasks.go.katago.callbacks import CHECKPOINT, digest_of
from lightning_tasks.go.katago.checkpoint import WRITER
from lightning_tasks.go.kinds import config_for_kind
from lightning_tasks.go.original import read_go_checkpoint, read_saved_network
from lightning_tasks.settings.options import flat
from lightning_tasks.storage.checkpoint_format import ENTRY
from lightning_tasks.storage.run_folder import RunFolder


@dataclass(frozen=True)
class FolderStart:
    """How training in a folder starts. ``settings`` name the network, and ``fresh`` discards our own run there."""

    settings: dict[str, Any]
    config: dict[str, Any]
    epochs_done: int = 0
    fresh: bool = False

    @property
    def arch(self) -> Architecture:
        return Architecture.from_config(self.config)


def find_folder_start(
    folder: Path, kind: str | None, initial: Path | None, optimizer: str, recipe: str | None, always_initial: bool
) -> FolderStart:
    """Choose where to start. Our own run resumes exactly, so it wins unless checkpoint.ckpt or the recipe changed."""
    newest, katagos = RunFolder(folder).checkpoints.newest(), folder / CHECKPOINT
    if always_initial and initial is not None:
        return _from_checkpoint(initial, newest is not None)
    if newest is not None and "config" in newest[1].get(ENTRY, {}) and _is_up_to_date(newest[1], katagos):
        entry = newest[1][ENTRY]
        stored = flat(entry["config"])
        keys = ["seed_everything", *(f"model.{name}" for name in GoConfig.with_role(FIXED))]
        is_same = (stored["model.optimizer"], stored["model.recipe"]) == (optimizer, recipe)
        if is_same or not katagos.is_file():
            settings = {key: stored[key] for key in keys if key in stored}
            return FolderStart(settings, newest[1]["hyper_parameters"]["architecture"], entry["epochs_done"])
    if not katagos.is_file() and (earlier := sorted(folder.glob("checkpoint_prev*.ckpt"))):
        raise InputError(f"{katagos}: is missing, though {earlier[0].name} is there. Copy that one into its place.")
    source = katagos if katagos.is_file() else initial
    if source is not None:
        return _from_checkpoint(source, newest is not None)
    if kind is None:
        raise InputError(f"-model-kind: {folder} holds no checkpoint yet. Give a kind, or -initial-checkpoint.")
    try:
        return FolderStart({"model.kind": kind}, config_for_kind(kind), fresh=newest is not None)
    except SettingError as error:
        raise InputError(f"-model-kind: {error.problem}") from error


def _from_checkpoint(source: Path, fresh: bool) -> FolderStart:
    settings = {"model.init_from": source, "model.init_weights": "live", "model.init_counters": True}
    return FolderStart(settings, read_saved_network(source, "live").fresh_network().config, fresh=fresh)


def _is_up_to_date(ours: dict[str, Any], katagos: Path) -> bool:
    known = ours["callbacks"].get("KataGoFolder", {"digest": None, "samples": -1})
    if digest_of(katagos) in (None, known["digest"]):
        return True
    # We write checkpoint.ckpt just before our own, so after a kill it can be one epoch ahead.
    writer, written = read_go_checkpoint(katagos).get(WRITER, {}), katagos.stat().st_mtime
    # After a divergence it can be far ahead, with the weights that the run has gone back from.
    has_diverged = any(file.stat().st_mtime >= written for file in katagos.parent.glob("checkpoints/diverged-*"))
    return bool(writer) and (has_diverged or writer.get("follows_samples") == known["samples"])
