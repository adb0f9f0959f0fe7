"""The package's shape: what it installs, and which part may import which."""

import ast
import configparser
import subprocess
import sys

import pytest

from tests.support import ROOT

FOLDERS = ("lightning_tasks", "callbacks", "configs", "datamodules")
WORKLOADS = ("go", "memory", "vision", "lorenz", "handwriting")
LEVELS = {
    "runtime": 0,
    "configs": 0,
    "callbacks": 1,
    **dict.fromkeys(WORKLOADS, 2),
    "datamodules": 3,
    "api": 4,
    "cli": 5,
}

# The files of a workload that tie it to Lightning.
CONNECTORS = ("task", "katago_exports", "katago_folder", "takeover")


def module_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ("lightning_tasks", *parts[parts[0] == "lightning_tasks" :])


SOURCES = {module_of(path): path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def modules_after(statement):
    script = f"import sys\n{statement}\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == {".".join(module[:-1]) for module in SOURCES}


def test_imports_run_one_way():
    crossings = [
        (module, imported)
        for module, path in SOURCES.items()
        for imported in imports_of(path)
        if module[1] in LEVELS and imported[0] == "lightning_tasks" and len(imported) > 1 and imported[1] in LEVELS
    ]
    assert len(crossings) > 100
    assert [(m, i) for m, i in crossings if m[1] != i[1] and LEVELS[i[1]] >= LEVELS[m[1]]] == []


def test_networks_losses_and_formats_import_no_lightning():
    plain = [module for module in SOURCES if module[1] in WORKLOADS and module[-1] not in CONNECTORS]
    plain.append(("lightning_tasks", "callbacks", "phases"))
    assert "lightning" not in modules_after(f"import {', '.join('.'.join(module) for module in plain)}")


@pytest.mark.parametrize("workload", WORKLOADS)
def test_each_workload_has_the_same_files(workload):
    own = {("lightning_tasks", workload, name) for name in ("task", "network", "losses", "original", "plots")}
    own |= {("lightning_tasks", "datamodules", workload, name) for name in ("module", "files", "batches")}
    assert own <= SOURCES.keys()


def test_the_shuffler_imports_no_torch():
    assert "torch" not in modules_after("import lightning_tasks.cli.main, lightning_tasks.go.commands.shuffle")


def test_importing_the_callbacks_imports_no_workload():
    loaded = {
        name.split(".")[1]
        for name in modules_after("from lightning_tasks.callbacks import *")
        if name.startswith("lightning_tasks.")
    }
    assert loaded == {"callbacks", "runtime"}


@pytest.mark.parametrize("name", ["trainer", "fit_loop", "epoch_loop"])
def test_lightnings_private_attributes_are_used_in_one_file(name):
    users = {path.name for path in SOURCES.values() if f"{name}._" in path.read_text()}
    assert users == {"internals.py"}
