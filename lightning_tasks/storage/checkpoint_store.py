"""The files in a checkpoint folder. At every instant each one is whole, and last.ckpt exists once it has existed."""

import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import atomic_write, keep_copy
from lightning_tasks.storage.checkpoint_format import ENTRY, DamagedCheckpoint, read_checkpoint, write_checkpoint

WITHIN_STEP = "within_step"  # marks a best.ckpt that lacks the gradients of the step under way
_NUMBERED = re.compile(r"(earlier|longterm)-step-(\d+)\.ckpt")


class AtomicCheckpointIO(TorchCheckpointIO):
    """For ``ModelCheckpoint`` and ``trainer.save_checkpoint``. Lightning's own writer can copy over the old file."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path) or storage_options is not None:
            super().save_checkpoint(checkpoint, path, storage_options)
        else:
            write_checkpoint(checkpoint, Path(path))


class CheckpointStore:
    """last.ckpt, best.ckpt, ``earlier-step-N.ckpt`` and ``longterm-step-N.ckpt``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last = folder / "last.ckpt"
        self.best = folder / "best.ckpt"

    def numbered(self, kind: str, step: int) -> Path:
        return self.folder / f"{kind}-step-{step:09d}.ckpt"

    def candidates(self) -> list[Path]:
        """The files that a run could go on from, newest first but for best.ckpt."""
        return [path for path in [self.last, *self._newest_first("earlier", "longterm"), self.best] if path.is_file()]

    def newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest whole checkpoint with its contents, or None if there has never been one."""
        damaged: list[Path] = []
        for path in self.candidates():
            try:
                checkpoint = read_checkpoint(path)
            except DamagedCheckpoint:
                damaged.append(path)
                continue
            if path != self.last:
                path, checkpoint = self._or_best(path, checkpoint)
                problem = "is damaged" if self.last in damaged else "is missing"
                echo(
                    f"{display_path(self.last)} {problem}; using {path.name}, from step {checkpoint['global_step']:,}."
                )
            return path, checkpoint
        if damaged:
            raise InputError(
                f"{damaged[0]}: damaged, and there is no whole checkpoint beside it. "
                "Restore it from a copy, or start over with --fresh."
            )
        return None

    def _or_best(self, path: Path, checkpoint: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
        """Whichever is newer. Only its contents tell the step of best.ckpt."""
        with suppress(InputError):
            best = checkpoint if path == self.best else read_checkpoint(self.best)
            if best["global_step"] > checkpoint["global_step"] and not best.get(ENTRY, {}).get(WITHIN_STEP):
                return self.best, best
        return path, checkpoint

    def write_last(self, checkpoint: dict[str, Any], replaced_step: int | None, keep_earlier: int) -> None:
        """Write last.ckpt. The file it replaces, known to be whole at ``replaced_step``, stays as an earlier one."""
        step = checkpoint["global_step"]
        if keep_earlier and replaced_step not in (None, step) and self.last.is_file():
            # If even the copy fails the disk is full, which writing last.ckpt is about to report.
            with suppress(OSError):
                keep_copy(self.last, self.numbered("earlier", replaced_step or 0))
        write_checkpoint(checkpoint, self.last)
        # Files from later steps belong to a course that the user left by going back; they are not ours to delete.
        for path in [path for path in self._newest_first("earlier") if _step_of(path) <= step][keep_earlier:]:
            path.unlink(missing_ok=True)

    def go_back_to(self, checkpoint: Path, step: int) -> None:
        """Make a checkpoint of that step the last one, and delete all later ones."""
        with checkpoint.open("rb") as source, atomic_write(self.last) as last:
            shutil.copyfileobj(source, last)
        later = [path for path in self._newest_first("earlier", "longterm") if _step_of(path) > step]
        with suppress(InputError):
            later += [self.best] if read_checkpoint(self.best)["global_step"] > step else []
        for path in later:
            path.unlink()

    def _newest_first(self, *kinds: str) -> list[Path]:
        paths = [path for kind in kinds for path in self.folder.glob(f"{kind}-*") if _NUMBERED.fullmatch(path.name)]
        return sorted(paths, key=_step_of, reverse=True)


def _step_of(path: Path) -> int:
    return int(path.stem.rpartition("-")[2])
