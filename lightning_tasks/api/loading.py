"""Loading a task from a run folder or a checkpoint."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule

from lightning_tasks.api.identity import Relocation
from lightning_tasks.api.trust import class_paths_in, untrusted
from lightning_tasks.components.task import BuiltInTask
from lightning_tasks.core.config import task_configs
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError
from lightning_tasks.core.files import PathLike
from lightning_tasks.core.local_copies import readable
from lightning_tasks.runtime.hooks import task_hooks
from lightning_tasks.settings.classes import datamodule_for, our_class
from lightning_tasks.settings.experiment import Spelling
from lightning_tasks.settings.options import flat, stored_options
from lightning_tasks.settings.settings import Settings
from lightning_tasks.storage.checkpoint_format import ENTRY, DamagedCheckpoint, Weights, chosen_weights, read_checkpoint
from lightning_tasks.storage.pruned_names import named_like
from lightning_tasks.storage.run_folder import RunFolder
from lightning_tasks.storage.study_folder import StudyFolder

SCRIPT_HINTS = "script_hints"


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A checkpoint that has been read."""

    path: Path
    checkpoint: dict[str, Any]

    @classmethod
    def find(cls, source: PathLike) -> Self:
        """Read a checkpoint file, or a run folder's best checkpoint, or else its last."""
        path = readable(source)
        if not path.exists():
            raise InputError(f"{source}: no such run folder or checkpoint. Check the path.")
        if not path.is_dir():
            return cls(path, read_checkpoint(path))
        store = RunFolder(path.parent if path.name == "checkpoints" else path).checkpoints
        if store.best.is_file():
            try:
                return cls(store.best, read_checkpoint(store.best))
            except DamagedCheckpoint:
                echo(f"{display_path(store.best)} is damaged; using the last checkpoint instead.")
        newest = store.newest()
        if newest is None and StudyFolder(path).journal.is_file():
            raise InputError(f"{source}: this study has no winner yet. Let tune end, or run its command again.")
        if newest is None:
            raise InputError(f"{source}: holds no checkpoint. Give a run folder in which fit has saved one.")
        return cls(*newest)

    @property
    def entry(self) -> dict[str, Any]:
        return self.checkpoint.get(ENTRY, {})

    @property
    def settings(self) -> dict[str, Any]:
        """The run's config, by keys such as ``model.lr``. A checkpoint of a plain Trainer has none."""
        return flat(self.entry.get("config", {}))

    def how_to_extend(self, spelling: Spelling) -> str:
        """Advice for a run that has finished here. Stages mostly end at a rate of 0, at which more steps do nothing."""
        limits = {self.settings.get(key) for key in ("trainer.max_steps", "trainer.max_epochs")}
        has_run_its_stages = self.entry.get("config", {}).get("stages") and limits <= {None, -1}
        return "add a stage" if has_run_its_stages else f"raise {spelling.limits}"

    @property
    def is_of_script(self) -> bool:
        """Whether its config only describes the objects that a script has handed to our Trainer."""
        return SCRIPT_HINTS in self.entry

    @property
    def step(self) -> int:
        return self.checkpoint.get("global_step", 0)

    @property
    def folder(self) -> Path | None:
        """The run folder in which the checkpoint lies, if it lies in one."""
        return self.path.parent.parent if self.path.parent.name == "checkpoints" else None

    @property
    def relocation(self) -> Relocation:
        return Relocation() if self.folder is None else Relocation.of(RunFolder(self.folder))

    def evaluation_config(self) -> dict[str, Any]:
        """Return the part of the run's config that an evaluation uses. It may name any class."""
        if "state_dict" not in self.checkpoint:
            chosen_weights(self.checkpoint, "live", self.path)  # raises, with the remedy
        stored = self.entry.get("config")
        if stored is None and "task" in self.entry:  # written under a plain Trainer
            task = self.entry["task"]
            arguments = {key: value for key, value in self.checkpoint["hyper_parameters"].items() if key != "spec"}
            model = {"class_path": task, "init_args": arguments}
            config = {"model": model, "data": {"class_path": datamodule_for(task)}}
        elif stored is None:
            raise InputError(f"{self.path}: holds no config. Give its config as --config and the file as --ckpt_path.")
        else:
            config = {key: stored.get(key) for key in ("seed_everything", "model", "data")}
            config["trainer"] = {"precision": stored["trainer"].get("precision")}
        for section in (config["model"], config["data"] or {}):
            if not isinstance(section, dict) or not isinstance(section.get("init_args", {}), dict):
                raise InputError(f"{self.path}: its config is malformed. Use an unedited checkpoint.")
        for name, overrides in self.stage_config().items():
            if config[name]:
                config[name] = config[name] | {"init_args": config[name].get("init_args", {}) | overrides}
        return config

    def stage_config(self) -> dict[str, dict[str, Any]]:
        """Return the overrides of the checkpoint's stage, except that stage's own training data."""
        stage = self.entry.get("stages", {})
        config = {name: {k: v for k, v in stage.get(name, {}).items() if k != "path"} for name in ("model", "data")}
        self.refuse_foreign_classes(config)
        return {name: overrides for name, overrides in config.items() if overrides}

    def refuse_foreign_classes(self, config: Mapping[str, Any]) -> None:
        for key, section in config.items():
            if foreign := [path for path in class_paths_in(section) if our_class(path) is None]:
                raise untrusted(self.path, foreign[0], key)

    def fixed_arguments(self, cls: type) -> dict[str, Any]:
        """Return the arguments that rebuild the saved network, so that the file of ``init_from`` is not needed."""
        taken = inspect.signature(cls).parameters  # a subclass may have fewer
        saved = self.checkpoint.get("hyper_parameters", {})
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
            saved = {key: value for key, value in saved.items() if key in taken}
        spec = ["spec"] if issubclass(cls, BuiltInTask) else []
        return {key: saved[key] for key in (*task_hooks(cls).fixed_settings, *spec) if key in saved}

    def load_into(self, task: LightningModule, weights: Weights) -> str:
        """Give a task the chosen weights, and say which they are."""
        state, name = chosen_weights(self.checkpoint, weights, self.path)
        task_hooks(task).take_results(self.entry)
        _given(task, state, self.path)
        return name

    def load_into_given(self, task: LightningModule, weights: Weights) -> str:
        """Do that for a task that the user has built. One of ours also takes its data's spec, such as a scaling."""
        if isinstance(task, BuiltInTask):
            task.on_load_checkpoint(self.checkpoint)
        return self.load_into(task, weights)


def _given(task: LightningModule, state: dict[str, Any], source: PathLike) -> LightningModule:
    try:
        task.load_state_dict(named_like(state, task.state_dict()), strict=task.strict_loading)
    except RuntimeError as error:
        raise InputError(f"{source}: its weights do not fit {type(task).__name__}. Use its own config.") from error
    return task


def config_of_model_file(source: PathLike) -> dict[str, Any] | None:
    """Return the config that stands in for a run's, if the source is a model in one workload's own format."""
    path = readable(source)
    return next(filter(None, (config.config_for_file(path) for config in task_configs())), None)


def load(source: PathLike, weights: Weights = "auto", into: LightningModule | None = None) -> LightningModule:
    """Return a trained task, in evaluation mode and on the CPU.

    Args:
        source: A checkpoint, a run folder for its best checkpoint, else its last, or a workload's own model file.
            Each may be a URL.
        weights: live, averaged, or auto for those that the run validated.
        into: A module of your own, which gets the weights. A checkpoint is not trusted to import code.
    """
    if config := config_of_model_file(source):
        task_class: Any = our_class(config["model"]["class_path"])
        with torch.random.fork_rng(devices=[]):
            imported: LightningModule = task_class.cls(**config["model"]["init_args"], init_weights=weights)
        if into is not None:
            return _given(into, imported.state_dict(), source).eval()
        return imported.eval()
    saved = LoadedCheckpoint.find(source)
    if into is not None:
        saved.load_into_given(into, weights)
        return into.eval()
    model = {"model": saved.evaluation_config()["model"]}
    saved.refuse_foreign_classes(model)
    settings = Settings(stored_options(model, display_path(saved.path), layer=-1))
    with torch.random.fork_rng(devices=[]):
        task: LightningModule = settings.build("model", **saved.fixed_arguments(settings.sections["model"].cls))
    saved.load_into(task, weights)
    return task.eval()
