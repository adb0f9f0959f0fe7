import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_record import LoopRecord
from tests.support import DATA

TRAINED = DATA / "go/export/trained-b2c16-swa"
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from lightning_tasks.cli.main import main; sys.exit(main())"


@pytest.fixture
def played(command, monkeypatch):
    """Run ``go play`` up to the engine's start, and return the contents of the model file and what was printed."""
    models = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    monkeypatch.setattr(Engine, "converse", lambda engine, model, *more: models.append(model.read_bytes()))

    def play(source, engine="/bin/sh"):
        printed = command("go", "play", source, f"--katago={engine}")
        assert not printed.out
        return models[-1], printed.err

    return play


@pytest.mark.engine
def test_a_cached_run_plays_without_torch_under_its_name_and_by_relative_paths(played):
    Path("runs/my run").mkdir(parents=True)
    shutil.copy(TRAINED / "model.ckpt", "runs/my run")
    assert "the averaged weights" in played("runs/my run", shutil.which("katago"))[1]
    Path("in.sgf").write_text("(;SZ[5];B[cc])")
    program = [sys.executable, "-c", WITHOUT_TORCH, "go", "play", "runs/my run", "--rules=Japanese", "--visits=2"]
    commands = "version\nkata-get-rules\nloadsgf in.sgf\ngenmove w\nprintsgf out.sgf\n"
    done = subprocess.run(program, input=commands, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    answers = done.stdout.strip().split("\n\n")
    assert len(answers) == 5 and all(answer.startswith("=") for answer in answers)
    assert answers[0].endswith("+my_run") and "TERRITORY" in answers[1]
    assert "B[cc]" in Path("out.sgf").read_text()
    assert {path.name for path in Path().iterdir()} == {"cache", "runs", "in.sgf", "out.sgf"}


def test_the_cache_follows_the_checkpoint_and_may_be_unwritable(played, monkeypatch):
    shutil.copy(TRAINED / "model.ckpt", "net.ckpt")
    first, _ = played("net.ckpt")
    assert played("net.ckpt") == (first, "net: the cached export of net.ckpt\n")
    shutil.copy(TRAINED.with_name("fixbrenorm") / "model.ckpt", "net.ckpt")
    second, _ = played("net.ckpt")
    assert second != first and [path.read_bytes() for path in Path("cache").rglob("*.gz")] == [second]
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("net.ckpt").absolute()))
    assert played("net.ckpt")[0] == second


def test_a_loop_plays_with_its_newest_accepted_network(played, command):
    Path("base").mkdir()
    LoopRecord(5).write(Path("base/loop.json"))
    assert "no network yet" in command("go", "play", "base", "--katago=/bin/sh", expect=2).err
    for name in "abc":
        Path("base/models", name).mkdir(parents=True)
        Path("base/models", name, "model.bin.gz").write_text(name)
    LoopRecord(5, networks=[{"name": name, "accepted": name != "c"} for name in "bac"]).write(Path("base/loop.json"))
    assert played("base")[0] == b"a"


@pytest.mark.parametrize("arguments", [[], ["net.bin.gz"], ["runs/mine"]])
def test_without_a_network_it_says_where_to_get_one(command, arguments):
    error = command("go", "play", *arguments, "--katago=/bin/sh", expect=2).err
    assert "katagoarchive.org" in error and "suit a CPU" in error
    assert all(str(Path(argument).absolute()) in error for argument in arguments)
