"""The sdist, the wheel that is built from it, and what works in a new process where only that wheel is installed."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

from benchmarks.short_runs.inputs import WORKLOADS
from lightning_tasks.core.errors import _PACKAGES
from tests.layout import FOLDERS, module_of
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("wheel")]  # so that it is built once
TRIAL = """
import io, json, socket, sys, warnings
from contextlib import redirect_stderr, redirect_stdout

def refuse(*address):
    sys.exit(f"the network was used: {address}")

socket.socket.connect = socket.getaddrinfo = refuse
import lightning_tasks as lt
from lightning_tasks import callbacks, datamodules
from lightning_tasks.cli.main import main

results = {}
for workload in sys.argv[1].split():
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main(["fit", "--config", f"{workload}.yaml", "--trainer.fast_dev_run", "true"])
    results[workload] = {"status": status, "out": out.getvalue(), "err": err.getvalue()}
    if status == 0:
        from lightning.pytorch import Trainer

        with redirect_stdout(io.StringIO()) as out, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            name = workload.title()
            task, data = getattr(lt, f"{name}Task")(), getattr(datamodules, f"{name}DataModule")()
            ours = [callbacks.Lookahead(), callbacks.EMA(0.9)] if sys.flags.no_site else []
            trainer = Trainer(fast_dev_run=True, enable_progress_bar=False, enable_model_summary=False, callbacks=ours)
            trainer.fit(task, data)
        plain = {"loss": float(trainer.callback_metrics["val/loss"]), "printed": out.getvalue()}
        results[workload] |= plain | {"warnings": [str(warning.message) for warning in caught]}
files = [module.__file__ for name, module in sys.modules.items() if name.startswith("lightning_tasks")]
print(json.dumps({"results": results, "files": files}))
"""
LIGHTNINGS_WARNINGS = ("LeafSpec", "`srun` command")  # about a deprecated class that it uses, and on a cluster


def build_and_install(folder):
    source = folder / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "dist", "runs", "*.egg-info", "__pycache__")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source], check=True, capture_output=True
    )
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    install = ["install", "--no-deps", "--no-index", "--no-compile", "--target", folder / "site", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    return wheel, sdist, folder / "site"


def without_extras():
    """A folder with links to all else that is installed."""
    folder, absent = Path("packages").absolute(), tuple(name for names in _PACKAGES.values() for name in names)
    folder.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not path.name.lower().startswith((*absent, "lightning_tasks")):
            (folder / path.name).symlink_to(path)
    return folder


def try_out(site, packages=None):
    command = [sys.executable, *(["-S"] if packages else []), "-c", TRIAL, " ".join(WORKLOADS)]
    path = os.pathsep.join(map(str, filter(None, (site, packages, os.environ["PYTHONPATH"]))))
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert all(file.startswith(str(site)) for file in found["files"])
    assert [line for line in done.stderr.splitlines() if "warning" in line.lower()] == []
    return found["results"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_and_install(tmp_path_factory.mktemp("built"))


@pytest.mark.long
def test_the_archives_are_whole_and_small(built):
    wheel, sdist, site = built
    sources = [
        path
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and path.suffix != ".pyc"
    ]
    expected = {"/".join([*module_of(path)[:-1], path.name]) for path in sources}
    with zipfile.ZipFile(wheel) as archive, tarfile.open(sdist) as tar:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
        for names in (archive.namelist(), tar.getnames()):
            assert {"LICENSE", "NOTICE", "py.typed", "go.yaml"} <= {name.rpartition("/")[2] for name in names}
    assert max(wheel.stat().st_size, sdist.stat().st_size) < 12_000_000
    assert (site / "bin/lightning-tasks").is_file()


@pytest.mark.long
def test_each_default_preset_and_a_plain_trainer_pass_a_trial_offline_and_quietly(built, tmp_path):
    for workload, result in try_out(built[2]).items():
        assert (result["status"], result["err"], result["printed"]) == (0, "", ""), workload
        openings = [line.split()[0] for line in result["out"].splitlines() if not line.startswith(("Stage", "step"))]
        assert openings == ["Config:", "Model:", "Data:", "Device:", "The"] and "\r" not in result["out"], workload
        assert [text for text in result["warnings"] if not any(part in text for part in LIGHTNINGS_WARNINGS)] == []
        assert 0 <= result["loss"] < 1000
    assert not any(tmp_path.iterdir())


@pytest.mark.long
def test_without_extras_three_workloads_train_and_two_name_theirs(built):
    results = try_out(built[2], without_extras())
    assert [results[workload]["status"] for workload in WORKLOADS] == [0, 2, 2, 0, 0]
    for workload in ("memory", "vision"):
        assert results[workload]["err"].endswith(f"pip install '.[{workload}]'\n")
        assert results[workload]["err"].count("\n") == 1
