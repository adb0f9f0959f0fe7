"""What users' programs can depend on, as plain values: signatures, flags, resolved presets and folder names."""

import inspect
import io
import os
import re
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest import mock

import yaml

from lightning_tasks.cli.main import main

PACKAGES = ("", ".callbacks", ".datamodules", ".go", ".memory", ".vision", ".lorenz", ".handwriting")
COMMANDS = (
    *("fit", "validate", "test", "predict", "export", "report", "memory generate"),
    *(f"go {name}" for name in ("loop", "shuffle", "train", "export", "convert", "match")),
    *("lorenz forecast", "lorenz assimilate", "handwriting write", "handwriting record"),
)
# A path, numbers, text, a list, a mapping, a section's switch, a class, and settings that make no new folder.
FOLDER_OPTIONS = (
    "--config=go.yaml --data.path=/data/selfplay --model.name=b6c96 --swa=null --seed_everything=3",
    "--config=vision.yaml --model.lr=3e-4 --data.aspect_range=[0.5,2] --data.num_workers=2 --trainer.devices=1",
    "--config=lorenz.yaml --model.network_args={substeps:\t4} --stages=rollout --trainer.max_epochs=3",
    "--config=memory.yaml --model.cache_size=8 --model.chunk_size=64 --trainer.precision=bf16-mixed",
    "--config=handwriting.yaml --data.class_path=HandwritingDataModule --ema.decay=0.99 --model.compile=true",
)
_FROM_THE_MACHINE = ("threads", "num-processes")


def signatures():
    """For each public function, class and method its parameters, and for any other public name None."""
    found = {}
    for package in (import_module(f"lightning_tasks{name}") for name in PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_repeated = inspect.isclass(value) and f"lightning_tasks.{name}" in found
            found[path] = None if is_repeated else parameters_of(value)
            if inspect.isclass(value) and not is_repeated:
                found |= {f"{path}.{member}": parameters_of(getattr(value, member)) for member in _members(value)}
    return found


def flags():
    """For each command and flag, the default that its help gives as one word."""
    found = {}
    with mock.patch.dict(os.environ, COLUMNS="1000"):
        for command in COMMANDS:
            rows = re.findall(
                r"^  (?:-\w(?: \w+)?, )?--([\w-]+)\s(.*(?:\n {8,}.*)?)", _printed(*command.split(), "-h"), re.M
            )
            defaults = {name: re.search(r"\(default: (\S+)\)$", text) for name, text in rows}
            found[command] = {
                name: default[1] if default and name not in _FROM_THE_MACHINE else None
                for name, default in defaults.items()
            }
    return found


def presets():
    names = [line.split()[0] for line in _printed("presets").splitlines()]
    printed = {name: _printed("fit", f"--config={name}", "--print_config") for name in names}
    return {name: yaml.safe_load(text.replace(str(Path.cwd()), ".")) for name, text in printed.items()}


def folders():
    """Where each set of options looks for its run."""
    return {line: re.search(r"runs/\S+", _printed("validate", *line.split(" ")))[0] for line in FOLDER_OPTIONS}


def _members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("lightning_tasks.")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_") or name == "__call__"})


def parameters_of(value):
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return None
    marks = {"KEYWORD_ONLY": "*, ", "VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    return [
        marks.get(one.kind.name, "") + one.name + ("" if one.default is one.empty else f"={_shown(one.default)}")
        for one in inspect.signature(value).parameters.values()
    ]


def _shown(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def _printed(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(out):
        main(arguments)
    return out.getvalue()
