"""The package's shape: what it installs, which part may import which, and how the parts know of each other."""

import ast
import configparser
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest
from lightning.pytorch import LightningDataModule, LightningModule, Trainer

from benchmarks.short_runs.inputs import WORKLOADS
from tests.layout import SOURCES
from tests.support import ROOT

# From the bottom. A folder imports only from earlier rows.
ROWS = (
    ("core", "configs"),
    ("storage",),
    ("runtime",),
    ("callbacks", "loggers"),
    ("settings", "components", "datamodules"),
    ("reports",),
    ("api",),
    WORKLOADS,
    ("cli",),
)
ROW_OF = {folder: number for number, row in enumerate(ROWS) for folder in row}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in SOURCES.items()}
# The files of a workload that tie it to Lightning, besides its commands.
CONNECTORS = ("task", "base", "callbacks", "training_metrics")


def imports_of(module):
    """The files of ours that it imports, also within functions and for type checkers."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "level", 0) == 0, module
            for alias in node.names:
                named = (*getattr(node, "module", "").split("."), *alias.name.split("."))
                named = tuple(filter(None, named))
                yield from [found for found in (named, named[:-1]) if found in SOURCES][:1]


IMPORTS = {module: set(imports_of(module)) for module in SOURCES}
CROSSINGS = [(m, i) for m, imported in IMPORTS.items() for i in imported if m[1] != i[1] and m[1][0] != "_"]


def nodes_of(kind):
    return [(module, node) for module, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def modules_after(statement):
    script = f"import sys\n{statement}\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    assert set(setup["options"]["packages"].split()) == {".".join(module[:-1]) for module in SOURCES}


def test_imports_run_one_way():
    assert len(CROSSINGS) > 100
    assert [(m, i) for m, i in CROSSINGS if ROW_OF[i[1]] >= ROW_OF[m[1]]] == []


def test_of_a_workload_only_the_commands_import_the_api_and_the_settings():
    reaching = [m for m, i in CROSSINGS if m[1] in WORKLOADS and i[1] in ("api", "reports", "settings")]
    assert {module[2] for module in reaching} == {"commands", "api"}


def test_no_workload_imports_anothers_data():
    owners = {module: {*module[1:3]} & {*WORKLOADS} for module in SOURCES}
    assert [(m, i) for m in SOURCES for i in IMPORTS[m] if owners[m] and owners[i] - owners[m]] == []


def test_files_form_no_circle():
    assert len(list(TopologicalSorter(IMPORTS).static_order())) == len(SOURCES)


def test_lightnings_private_attributes_are_used_in_one_file():
    trainer = Trainer(accelerator="cpu", logger=False)
    inherited = {*dir(LightningModule()), *dir(LightningDataModule())}
    parts = (trainer, trainer.strategy, trainer.fit_loop, trainer.fit_loop.epoch_loop, trainer.validate_loop)
    private = inherited.union(*map(dir, parts))
    # Of ``self``, only a task or a DataModule has Lightning's.
    of_self = {module: inherited if module[-1] in ("task", "module", "base") else () for module in SOURCES}
    users = {
        module[-1]
        for module, node in nodes_of(ast.Attribute)
        if re.match("_[^_]", node.attr)
        and node.attr in (of_self[module] if ast.unparse(node.value) == "self" else private)
    }
    assert users == {"internals"}


@pytest.mark.slow
def test_networks_losses_and_formats_import_no_lightning():
    plain = [
        module for module in SOURCES if module[1] in WORKLOADS and not {*module} & {*CONNECTORS, "commands", "api"}
    ]
    plain.append(("lightning_tasks", "callbacks", "phases"))
    assert "lightning" not in modules_after(f"import {', '.join('.'.join(module) for module in plain)}")


def test_the_core_the_reports_and_all_configs_and_flags_import_no_torch():
    light = [
        module for module in SOURCES if module[1] in ("core", "reports", "cli") or module[-1] in ("flags", "config")
    ]
    assert "torch" not in modules_after(f"import {', '.join('.'.join(module) for module in light)}")
