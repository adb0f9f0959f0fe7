"""How every run ends: its main figures, its files and pictures, and the next command."""

import shlex
from contextlib import suppress
from pathlib import Path

from lightning.pytorch import LightningDataModule, LightningModule
from tqdm import tqdm

from lightning_tasks.api.loading import SavedRun
from lightning_tasks.core.console import say, shown
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import writing
from lightning_tasks.reports.run import Run
from lightning_tasks.runtime.hooks import is_default, task_hooks
from lightning_tasks.storage.checkpoint_format import UnsafeCheckpoint
from lightning_tasks.storage.headlines import format_figures, headline_keys
from lightning_tasks.storage.run_folder import RunFolder


def say_reached_end(run: Run, step: int) -> None:
    latest = {"step": step, "samples": 0, "seconds": 0} | run.latest
    clock = tqdm.format_interval(latest["seconds"])
    say(f"Finished at step {latest['step']:,}, after {latest['samples']:,} samples and {clock}.")


def say_already_finished(saved: SavedRun, place: Path) -> None:
    say(
        f"{shown(place)} is finished, at step {saved.step:,}. "
        "Raise --trainer.max_steps or --trainer.max_epochs to extend it, or start over with --fresh."
    )


def close_run(run: Run, task: LightningModule, data: LightningDataModule | None) -> None:
    """Print the main figures and the paths, and draw the workload's pictures with the weights that ``load`` gives."""
    folder, latest, hooks = RunFolder(run.path), run.latest, task_hooks(task)
    for split in ("", "train", "val_live", "val"):
        if figures := format_figures(latest, headline_keys(latest, hooks.headline_metrics, split)):
            say(f"  {figures}")
    say(f"Metrics:    {shown(folder.metrics.path)}")
    saved = None
    with suppress(UnsafeCheckpoint):  # the first save has warned of it
        saved = SavedRun.find(run.path) if folder.checkpoints.candidates() else None
    if saved is not None:
        say(f"Checkpoint: {shown(saved.path)} (step {saved.step:,})")
    if data is not None and not is_default(hooks.draw_figures):
        if saved is not None:
            saved.load_into(task, "auto")
        task.float().eval()
        with writing(folder.figures):
            folder.figures.mkdir(exist_ok=True)
            hooks.draw_figures(data, folder.figures)
    for picture in folder.pictures():
        say(f"Picture:    {shown(picture)}")
    if saved is not None and type(task).__module__ != "__main__":  # which no command could import
        say(f"Next:       lightning-tasks {hooks.next_command} {_pointing_to(saved, folder)}")


def _pointing_to(saved: SavedRun, folder: RunFolder) -> str:
    """A checkpoint is not trusted to name the user's own classes, and a config is."""
    try:
        saved.evaluation_config()
    except InputError:
        return f"--config {shlex.quote(shown(folder.config))} --ckpt_path {shlex.quote(shown(saved.path))}"
    return f"--from {shlex.quote(shown(folder.path))}"
