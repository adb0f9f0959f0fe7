"""Settings, each declared once with its type, default, limits, help and roles. No torch is imported.

A field of a ``Config`` is the only declaration of a setting. The constructor's keywords, the keys of a config file, the
command's flags and the help all come from it.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from enum import Flag, auto
from functools import cache, reduce, wraps
from importlib import import_module
from operator import or_
from pathlib import Path
from types import MappingProxyType, NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeAlias, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lightning_tasks.core import checks
from lightning_tasks.core.charts import Chart
from lightning_tasks.core.errors import SettingError, suggest
from lightning_tasks.core.files import PathLike
from lightning_tasks.core.urls import is_url

Weights = Literal["auto", "live", "averaged"]
Compile = Literal["auto", "graphs", "replay"] | bool
# The types of the settings that have the role MODULE. At run time they are stand-ins that need no torch.
if TYPE_CHECKING:
    from torch import nn, optim

    Module: TypeAlias = nn.Module
    OptimizerFactory: TypeAlias = Callable[..., optim.Optimizer]
else:
    Module, OptimizerFactory = Callable[..., Any], Callable[..., object]

MOST_FOLDS = 1000
_TYPE_WORDS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "text",
    Path: "a path",
    NoneType: "null",
}
_LIST_WORDS: dict[Any, str] = {
    int: "a list such as [1, 2]",
    float: "a list such as [0.5, 1]",
    str: "a list such as [a, b]",
}


class Role(Flag):
    """What shared code may know about a setting. A field of the type ``Path`` needs no role to be treated as a path."""

    COMMON = auto()  # People often change it, so the short help shows it.
    FIXED = auto()  # A saved state means nothing under another value, so a run cannot resume with one.
    NEUTRAL = auto()  # Another value makes no new experiment, and no new run folder.
    STAGED = auto()  # A stage may change it.
    TRAINING = auto()  # It has an effect only in fit.
    SCHEDULE = auto()  # It belongs to the task's own learning-rate schedule, which stages or StagedLR replace.
    DURATION = auto()  # It counts steps, epochs or samples of the run, so ``length`` scales it.
    PHASED = auto()  # It may be a list of phases, whose ends ``length`` moves.
    VALIDATION = auto()  # It chooses the validation items, so scores under two values cannot be compared.
    OF_PATH = auto()  # It says how the data at ``path`` is stored, and does not apply to other data.
    CACHE = auto()  # It is a folder that the run writes to, and no part of the data.
    BATCH = auto()  # Lowering it is the remedy when memory runs out.
    MODULE = auto()  # It is an object such as a torch module, which a config file gives as a class_path.
    NAME_OR_FOLDER = auto()  # It is a Hugging Face model's name, or a local folder with a config.json.
    SEVERAL = auto()  # It is a path that may be a pattern, or a list of paths, which becomes one.
    SHORTCUT = auto()  # ``test`` also takes it as a flag without a section, as in --cache-sizes.
    PREDICT_SHORTCUT = auto()  # ``predict`` does, as in --members.


COMMON, FIXED, NEUTRAL, STAGED, TRAINING = Role.COMMON, Role.FIXED, Role.NEUTRAL, Role.STAGED, Role.TRAINING
SCHEDULE, VALIDATION, OF_PATH, CACHE, BATCH = Role.SCHEDULE, Role.VALIDATION, Role.OF_PATH, Role.CACHE, Role.BATCH
MODULE, NAME_OR_FOLDER, SHORTCUT = Role.MODULE, Role.NAME_OR_FOLDER, Role.SHORTCUT
DURATION, PHASED, SEVERAL, PREDICT_SHORTCUT = Role.DURATION, Role.PHASED, Role.SEVERAL, Role.PREDICT_SHORTCUT


def setting(
    default: Any, *roles: Role, above: float | None = None, at_least: float | None = None, at_most: float | None = None
) -> Any:
    """Declare a field's default, roles and limits. The limits hold for a number, or for each number in a list."""
    limits = {"above": above, "at_least": at_least, "at_most": at_most}
    declared: dict[str, Any] = {
        "roles": [role.name for role in roles],
        "limits": {name: limit for name, limit in limits.items() if limit is not None},
    }
    return Field(default, json_schema_extra=declared)


class _Frozen(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def changed(self, **values: Any) -> Self:
        """Return a copy with these values, which is checked like the original."""
        return type(self)(**dict(self) | values)


class DataSpec(_Frozen):
    """A description of data, such as its classes or its grid. Its fields are plain values, so a checkpoint holds it."""

    def plain(self) -> dict[str, Any]:
        """Return the fields as dicts, lists, numbers and text."""
        plain: dict[str, Any] = _plain(self.model_dump())
        return plain


class Config(_Frozen):
    """The settings of one class or command, checked when they are made. A wrong one raises a ``SettingError``."""

    found_elsewhere: ClassVar[Mapping[str, str]] = MappingProxyType({})  # the keys that people mean by these

    def __init__(self, /, **values: Any) -> None:
        cls = type(self)
        for name, value in values.items():
            if name not in cls.model_fields:
                raise SettingError(name, f"unknown setting. {suggest(name, cls.model_fields)}")
            if is_url(value) and cls.reads_url(name):
                values[name] = checks.downloaded(name, value)
            elif cls.is_path(name) and isinstance(value, str | os.PathLike):
                values[name] = checks.optional_path(name, value)
            elif isinstance(value, list | tuple) and name in cls.with_role(SEVERAL):
                values[name] = checks.paths(name, value)
            elif hasattr(value, "tolist"):  # from NumPy or torch
                values[name] = value.tolist()
        try:
            super().__init__(**values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            if name not in values:
                raise SettingError(name, "has no default. Give a value.") from error
            raise cls.wrong_type(name, values[name]) from error
        for name, given in values.items():
            if isinstance(given, bool) != isinstance(getattr(self, name), bool):  # pydantic takes True for 1
                raise cls.wrong_type(name, given)
            cls.check_limits(name, getattr(self, name))
        self.check()

    def check(self) -> None:
        """Raise a ``SettingError`` for what types and limits cannot express, such as two settings that conflict."""

    def plain(self) -> dict[str, Any]:
        """Return the settings as a checkpoint holds them: as plain values, and without torch modules."""
        values = {name: getattr(self, name) for name in self.names()}
        return {name: _plain(value) for name, value in values.items() if not callable(value)}

    @classmethod
    def names(cls) -> list[str]:
        """Return the settings' names in the order of their declaration, with those inherited from this module last."""
        classes = [base for base in reversed(cls.__mro__) if issubclass(base, Config) and base.__module__ != __name__]
        declared = [name for base in classes for name in inspect.get_annotations(base) if name in base.model_fields]
        return list(dict.fromkeys([*declared, *cls.model_fields]))

    @classmethod
    @cache
    def with_role(cls, role: Role) -> tuple[str, ...]:
        """Return the names of the settings that have this role."""
        return tuple(name for name in cls.names() if role.name in cls._declared(name).get("roles", ()))

    @classmethod
    def limits(cls, name: str) -> dict[str, float]:
        """Return a setting's limits, as the keywords of ``checks.number``."""
        limits: dict[str, float] = cls._declared(name).get("limits", {})
        return limits

    @classmethod
    def check_limits(cls, name: str, value: Any) -> None:
        """Raise if a number, or a number in a list, is not finite or lies beyond the setting's limits."""
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, int | float) and not isinstance(part, bool):
                checks.number(name, part, **cls.limits(name))

    @classmethod
    def is_path(cls, name: str) -> bool:
        return Path in alternatives(cls.model_fields[name].annotation)

    @classmethod
    def reads_url(cls, name: str) -> bool:
        """Whether a setting is a path that a task or its data only reads, and so may be a URL."""
        return issubclass(cls, TaskConfig | DataConfig) and cls.is_path(name) and name not in cls.with_role(CACHE)

    @classmethod
    def help(cls, name: str) -> str:
        """Return a setting's docstring on one line."""
        return " ".join((cls.model_fields[name].description or "").split())

    @classmethod
    def parameters(cls) -> list[inspect.Parameter]:
        """Return the settings as the parameters of a function. A setting with the role MODULE imports torch."""
        parameters = []
        for name in cls.names():
            field = cls.model_fields[name]
            real: dict[Any, Any] = {Path: PathLike}
            if name in cls.with_role(MODULE):
                from torch import nn, optim

                real = {Module: nn.Module, OptimizerFactory: Callable[..., optim.Optimizer]}
            annotation = reduce(or_, (real.get(kind, kind) for kind in alternatives(field.annotation)))
            default = inspect.Parameter.empty if field.is_required() else field.default
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
        return parameters

    @classmethod
    def wrong_type(cls, name: str, value: Any) -> SettingError:
        """Return the error for a value that does not fit the setting's type."""
        annotation = cls.model_fields[name].annotation
        choices = [part for part in alternatives(annotation) if get_origin(part) is Literal]
        nearest = suggest(value, [str(word) for part in choices for word in get_args(part)]) if choices else ""
        hint = f" {nearest}" if nearest.endswith("?") else ""
        return SettingError(name, f"got {repr(value)[:80]}; give {describe_type(annotation)}.{hint}")

    @classmethod
    def _declared(cls, name: str) -> dict[str, Any]:
        declared = cls.model_fields[name].json_schema_extra
        return declared if isinstance(declared, dict) else {}


class TaskConfig(Config):
    """The settings that every built-in task has. A subclass declares one again to give it its own help."""

    out_of_memory_remedy: ClassVar[str] = (
        "Halve the batch and double the accumulation, which keeps the samples in a step."
    )

    found_elsewhere = MappingProxyType({"batch_size": "data.batch_size", "learning_rate": "model.lr"})
    report_charts: ClassVar[tuple[Chart, ...]] = ()
    run_entries: ClassVar[tuple[str, ...]] = ()  # patterns of the files and folders that it adds to a run's folder

    init_from: Path | None = setting(None, FIXED, COMMON)
    """A checkpoint or a file of weights to start from."""
    init_weights: Weights = setting("auto", FIXED)
    """Which weights to take from ``init_from``: live, averaged, or auto for those that its run validated."""

    def check(self) -> None:
        for switch in ("init_optimizer", "init_schedule"):
            if getattr(self, switch, False) and self.init_from is None:
                raise SettingError(switch, "there is no file to take it from. Give init_from too.")

    @classmethod
    def config_for_file(cls, path: Path) -> dict[str, Any] | None:
        """Return the config that stands in for a run's, if the file is a model in this workload's own format."""
        return None

    @classmethod
    def report_figures(cls, run: Path) -> list[Path]:
        """Return the figures outside a run's folder that its report should show."""
        return []


class GradientTaskConfig(TaskConfig):
    """The settings of a built-in task that learns by gradient."""

    compile: Compile = setting("auto", NEUTRAL, TRAINING)
    """How the training step is run: true compiles it, replay captures it in CUDA graphs, graphs does both, and auto
    compiles a run that is long enough to repay that."""


def task_configs() -> list[type[TaskConfig]]:
    """Return the Config of each built-in task, so that shared code can ask them all without naming one."""
    package = import_module("lightning_tasks")
    exported = (getattr(package, name) for name in package.__all__ if name.endswith("Config"))
    return [config_class for config_class in exported if issubclass(config_class, TaskConfig)]


class DataConfig(Config):
    """The settings that every built-in DataModule has. A subclass declares one again to give it its own help."""

    path: Path | None = setting(None, COMMON, VALIDATION)
    """The training data."""
    val_path: Path | None = setting(None, COMMON, VALIDATION)
    """The validation data. By default, a part of ``path`` is held out."""
    test_path: Path | None = setting(None, NEUTRAL)
    """The data that ``test`` scores."""
    batch_size: int = setting(32, COMMON, STAGED, TRAINING, BATCH, at_least=1)
    """The number of training samples in a batch, per device."""
    num_workers: int | None = setting(None, NEUTRAL, at_least=0)
    """The number of processes that prepare batches ahead. The default depends on the device and the spare cores."""
    seed: int | None = setting(None, TRAINING, at_least=0)
    """The seed of the data's order and augmentation. The default is that of ``seed_everything``."""

    @property
    def has_changing_files(self) -> bool:
        """Whether the files are meant to change during a run, so that a resume must not refuse other ones."""
        return False


class FoldedDataConfig(DataConfig):
    """The settings of a built-in DataModule that can split its training data into folds."""

    folds: int | None = setting(None, FIXED, VALIDATION, at_least=2, at_most=MOST_FOLDS)
    """The number of folds that the training data is split into, in place of ``val_fraction``. Without ``fold``, all
    of them are trained on, and the command fit first cross-validates over them."""
    fold: int | None = setting(None, FIXED, VALIDATION, at_least=0)
    """Validate on this one of the ``folds``, counted from 0, and train on the others."""

    def check(self) -> None:
        if self.fold is not None and self.folds is None:
            raise SettingError("fold", "is one of the folds, and there are none. Give folds too.")
        if self.fold is not None and self.folds is not None and self.fold >= self.folds:
            raise SettingError("fold", f"got {self.fold}; give a number from 0 to {self.folds - 1}.")

    @property
    def held_out_fold(self) -> tuple[int, int] | None:
        """``fold`` and ``folds``, if one fold is held out."""
        return None if self.fold is None or self.folds is None else (self.fold, self.folds)


def takes(config_class: type[Config], spec_class: type[DataSpec] | None = None) -> Callable[..., Callable[..., Any]]:
    """Let a function or a constructor with a parameter ``config`` be called with that config's settings in its place.

    Its signature and its docstring then list the settings, for editors, ``help`` and LightningCLI. A ready-made config
    is accepted too. With ``spec_class``, the parameter ``spec`` also takes the dict that a checkpoint holds.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        signature, names = inspect.signature(function), config_class.names()
        place = list(signature.parameters).index("config")
        before, after = list(signature.parameters.values())[:place], list(signature.parameters.values())[place + 1 :]

        @wraps(function)
        def with_settings(*args: Any, **keywords: Any) -> Any:
            others = {other.name: keywords.pop(other.name) for other in (*before, *after) if other.name in keywords}
            if spec_class is not None and isinstance(others.get("spec"), Mapping):
                others["spec"] = spec_class(**others["spec"])
            if args[place:] and isinstance(args[place], Config):
                return function(*args, **others, **keywords)
            config = config_class(**dict(zip(names, args[place:], strict=False)), **keywords)
            return function(*args[:place], config=config, **others)

        after = [other.replace(kind=other.KEYWORD_ONLY) for other in after]
        after = [other.replace(annotation=dict | None) if other.name == "spec" else other for other in after]
        arguments = "\n".join(f"    {name}: {config_class.help(name)}" for name in names)
        with_settings.__doc__ = f"{inspect.getdoc(function) if function.__doc__ else 'Check the settings.'}\n\n"
        with_settings.__doc__ += f"Args:\n{arguments}"
        vars(with_settings).update(
            __signature__=signature.replace(parameters=[*before, *config_class.parameters(), *after]),
            config_class=config_class,
        )
        return with_settings

    return decorate


def config_class_of(cls: type) -> type[Config] | None:
    """Return the Config that a class, or its nearest base, is made from."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    return next(filter(None, (getattr(constructor, "config_class", None) for constructor in constructors)), None)


class Configured:
    """A task or a DataModule that is made from a ``Config``, whose roles answer the hooks about its settings."""

    config: Any  # each subclass narrows it to its own Config

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if config_class := getattr(vars(cls).get("__init__"), "config_class", None):
            for role in (FIXED, NEUTRAL, STAGED, SCHEDULE, DURATION):
                setattr(cls, f"{str(role.name).lower()}_settings", config_class.with_role(role))
            if of_path := config_class.with_role(OF_PATH):
                cls.settings_of_path = of_path  # type: ignore[attr-defined]

    def unused_settings(self, stage: str) -> dict[str, str]:
        """Outside fit, the settings with the role TRAINING have no effect. A subclass adds its own reasons."""
        return {} if stage == "fit" else dict.fromkeys(self.config.with_role(TRAINING), "it is for training")


def alternatives(annotation: Any) -> tuple[Any, ...]:
    """Return the members of a union, or the type alone if it is none."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return tuple(member for part in get_args(annotation) for member in alternatives(part))
    return (annotation,)


def describe_type(annotation: Any) -> str:
    """Say what to give for a type, as in "a number or null"."""
    *others, last = dict.fromkeys(word for part in alternatives(annotation) for word in _words_for(part))
    return f"{', '.join(others)} or {last}" if others else last


def _words_for(annotation: Any) -> list[str]:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return [str(value) for value in arguments]
    if origin in _TYPE_WORDS or not isinstance(origin, type):
        return [_TYPE_WORDS.get(origin, str(annotation))]
    if origin is Callable:
        return ["a class_path"]
    if issubclass(origin, Mapping):
        return ["a mapping"]
    if not hasattr(origin, "__iter__"):
        return [f"the class_path of any {origin.__name__}"]
    return [_LIST_WORDS.get(next(iter(arguments), None), "a list in [brackets]")]


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
