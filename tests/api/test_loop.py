import json
import random
import re
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import lightning_tasks as lt
from lightning_tasks.cli.main import main
from lightning_tasks.go.commands import loop as loop_module
from lightning_tasks.go.engine.games import Match, SelfPlay
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_config import LoopConfig
from tests.go.support import V117
from tests.processes import Job
from tests.release.runs import unpack
from tests.support import DATA

pytestmark = [pytest.mark.slow, pytest.mark.engine]
SMALL = ["--board-size=5", "--games=6", "--visits=4", "--min-rows=100", "--samples-per-generation=256", "--threads=1"]
SMALL += ["--final-games=2", "--data.batch_size=64"]
START = V117 / "import/v10/model.bin.gz"


@pytest.fixture
def started(monkeypatch):
    """The subcommands that the engine has been given so far, each with its settings."""
    asked, start = [], Engine.start

    def noting_settings(engine, name, settings, *more):
        asked.append((name, settings))
        return start(engine, name, settings, *more)

    monkeypatch.setattr(Engine, "start", noting_settings)
    return asked


def record():
    return json.loads(Path("my base/loop.json").read_text())


def loop(*more):
    return ["go", "loop", "my base", *SMALL, *more]


def engines_in(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").resolve() == folder.resolve() and b"katago" in (process / "cmdline").read_bytes():
                found.append(process)
    return found


def assert_whole(generations):
    base, networks = Path("my base"), record()["networks"]
    assert [network["name"].split("-")[1] for network in networks] == [f"s{256 * n}" for n in range(1, generations + 1)]
    for network in networks:
        assert (
            base / ("models" if network["accepted"] else "rejectedmodels") / network["name"] / "model.bin.gz"
        ).exists()
    assert not [*(base / "modelstobetested").iterdir(), *(base / "torchmodels_toexport").iterdir()]
    assert (base / "train/loop/checkpoint.ckpt").exists()


def test_from_nothing_and_then_further(command):
    users = [Path("my base/shuffleddata", name) for name in "abcd"]
    for folder in users:
        folder.mkdir(parents=True)
    command(*loop("--generations=2", "--model.kind=b2c16-fson"))
    assert_whole(2)
    assert Path("my base/elo.png").read_bytes().startswith(b"\x89PNG") and not Path("my base/gatekeepersgf").exists()
    assert {path.parent.name for path in Path("my base/selfplay").glob("*/tdata")} == {
        "random",
        record()["networks"][0]["name"],
    }
    before = record()["networks"]
    assert "Finished 2 generations" in command(*loop("--generations=2")).out and len(record()["matches"]) == 1
    printed = command(*loop("--time-limit=0.0001")).out
    assert "time limit" in printed and "Network: my base/models/" in printed
    command(*loop("--generations=3"))
    assert_whole(3)
    assert record()["networks"][:2] == before
    assert all(folder.exists() for folder in users)
    assert "model.kind was b2c16-fson" in command(*loop("--model.kind=b4c32"), expect=2).err
    assert "plays on 5" in command(*loop("--board-size=7"), expect=2).err


def test_killed_in_every_stage_it_goes_on():
    moments = random.Random(0)
    for stage in ("selfplay", "shuffle", "train", "export", "gate", "train"):
        job = Job(main, loop("--generations=99", "--gate-games=2", "--match-every=2", "--match-games=2"))
        job.wait_until(lambda job=job, stage=stage: "starting at" in job.output and record()["stage"] == stage)
        time.sleep(moments.uniform(0, 0.05))
        job.kill()
    generations = record()["generation"]
    Job(main, loop(f"--generations={generations}")).finish()
    assert_whole(generations)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_no_engine_is_left_behind(command, number, status):
    job = Job(main, loop("--games=1000000"))
    job.wait_until(lambda: engines_in(Path("my base")))
    assert "another process is running a loop" in command(*loop(), expect=2).err
    job.signal(number)
    job.finish(expect=status)
    deadline = time.monotonic() + 10
    while engines_in(Path("my base")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not engines_in(Path("my base"))


def test_the_engine_plays_during_the_training_and_ends_with_a_failure(command, monkeypatch):
    train, playing = loop_module.train, []

    def failing_in_the_second(*arguments, **options):
        deadline = time.monotonic() + 10  # a process shows no command line until the kernel has finished starting it
        while playing and not engines_in(Path("my base")) and time.monotonic() < deadline:
            time.sleep(0.01)
        playing.append(bool(engines_in(Path("my base"))))
        if len(playing) == 2:
            raise lt.RunFailed("No training.")
        train(*arguments, **options)

    def endless_third(config, generation, *more):
        return SelfPlay(games=10**6 if generation == 3 else 20, visits=2, cheap_share=0)

    monkeypatch.setattr(loop_module, "train", failing_in_the_second)
    monkeypatch.setattr(LoopConfig, "self_play", endless_third)
    assert "No training" in command(*loop("--generations=3"), expect=1).err
    assert playing == [False, True] and not engines_in(Path("my base"))


def test_small_boards_come_first_and_each_point_of_the_curve_is_a_match(command, started):
    flags = ["--board-size=9", "--komi=5.5", "--visits=2", "--cheap-share=0", "--games=4", "--model.kind=b2c16-fson"]
    command(*loop(*flags, "--generations=4", "--match-every=2", "--match-games=1", "--match-visits=1"))
    played = [(given["bSizes"], given["komiMean"], given["dataBoardLen"]) for name, given in started if name != "match"]
    assert played == [(7, 9, 9), (8, 10, 9), (9, 5.5, 9), (9, 5.5, 9)]
    names, matches = [network["name"] for network in record()["networks"]], record()["matches"]
    pairings = [(names.index(match["name"]), names.index(match["opponent"]), match["games"]) for match in matches]
    assert pairings == [(1, 0, 1), (3, 1, 2)]
    games = game_records("matches/*.sgfs")
    assert len(games) == 3 and all("SZ[9]" in game for game in games)
    assert sum(match["wins"] for match in matches) == sum(
        f"P{colour}[A]" in game and f"RE[{colour}+" in game for game in games for colour in "BW"
    )


def test_the_curve_against_an_opponent_of_the_users(command):
    assert "no such model file" in command(*loop("--opponent=nowhere.bin.gz"), expect=2).err
    assert "cannot be started" in command(*loop("--opponent=gtp:nowhere"), expect=2).err
    assert "default rules" in command(*loop("--opponent=gtp:gnugo", "--rules=japanese"), expect=2).err
    assert not Path("my base").exists()
    assert f"Against {START}: " in command(*loop("--generations=1", f"--opponent={START}")).out
    assert [(match["opponent"], match["games"]) for match in record()["matches"]] == [(str(START), 2)]


def test_a_network_that_the_engine_cannot_run_is_refused_before_any_game(command):
    assert "no elu activation" in command(*loop("--model.kind=b2c16-elu"), expect=2).err
    assert "at least data.batch_size" in command(*loop("--min-rows=5"), expect=2).err
    assert not Path("my base").exists()


def game_records(pattern):
    return [game for path in Path("my base").glob(pattern) for game in path.read_text().splitlines()]


def trained_with():
    return yaml.safe_load(Path("my base/train/loop/config.yaml").read_text())


def test_a_starting_network_plays_first_and_the_rules_are_remembered(command):
    shutil.copy(START, "published.bin.gz")
    first = ["--from=published.bin.gz", "--rules=Japanese", "--komi=3.5"]
    assert "network is that of --from" in command(*loop(*first, "--model.kind=b2c16"), expect=2).err
    assert "nowhere.bin.gz" in command(*loop("--from=nowhere.bin.gz"), expect=2).err
    assert not Path("my base").exists()
    command(*loop("--generations=1", "--gate-score=0", "--gate-games=2", *first))
    assert [path.parent.name for path in Path("my base/selfplay").glob("*/tdata")] == ["start"]
    start, played, trained = (
        torch.cat([weight.flatten() for weight in lt.load(path).parameters()])
        for path in (START, "my base/models/start/model.bin.gz", "my base/train/loop")
    )
    assert torch.equal(start, played) and 0 < (trained - start).norm() < 0.01 * start.norm()

    Path("published.bin.gz").unlink()
    command(*loop("--generations=2", "--from=published.bin.gz", "--gate-games=2"))
    assert {match["opponent"] for match in record()["matches"]} == {"start"}
    assert [network["name"][:9] for network in record()["networks"]] == ["start", "loop-s256", "loop-s512"]
    gated = game_records("gatekeepersgf/*/games.sgfs")
    assert len(gated) == 4 and all("KM[3.5]" in game for game in gated)
    assert all("scoreTERRITORYtaxSEKI" in game for game in gated + game_records("selfplay/*/sgfs/*"))
    assert "began from" in command(*loop(f"--from={START}"), expect=2).err


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0.9, 1), (0.75, 0.1, 0.4)])
def test_a_cheap_search_gives_no_row(share, least, most):
    Path("my base/models").mkdir(parents=True)
    SelfPlay(games=20, visits=8, cheap_share=share).play(Engine(), Match(board_size=5), Path("my base"))
    moves = sum(len(re.findall(r";[BW]\[", game)) for game in game_records("selfplay/*/sgfs/*"))
    rows = sum(len(np.load(path)["globalInputNC"]) for path in Path("my base/selfplay").glob("*/tdata/*.npz"))
    assert least <= rows / moves <= most


def test_a_folder_of_the_first_release_goes_on_as_it_was(command, started):
    unpack(DATA / "releases/0.1.0/loop.tar.xz")
    before, config = record(), trained_with()
    flags = [flag for flag in SMALL if "visits" not in flag]
    command("go", "loop", "my base", *flags, "--generations=2", "--gate-games=2", "--final-games=0")
    asked = dict(started)
    assert_whole(2)
    assert record()["networks"][:1] == before["networks"]
    assert asked["match"]["maxVisits"] == asked["selfplay"]["maxVisits"] == 24
    assert not asked["selfplay"]["cheapSearchProb"] and not asked["selfplay"]["reduceVisits"]
    for section in ("staged_lr", "swa", "lookahead", "brenorm"):
        assert config[section].items() <= trained_with()[section].items()
    assert trained_with()["model"]["init_args"]["optimizer"] == "sgd"


def test_a_folder_of_the_second_release_resumes(command):
    unpack(DATA / "releases/0.2.0/loop.tar.xz")
    before, config = record(), trained_with()
    command(*loop("--generations=2"))
    assert_whole(2)
    assert record()["networks"][:1] == before["networks"] and record()["flags"] == {"small_board_generations": 0}
    assert config["model"]["init_args"].items() <= trained_with()["model"]["init_args"].items()
    assert all(trained_with()[section] == config[section] for section in ("staged_lr", "swa", "lookahead", "brenorm"))


@pytest.mark.parametrize("flag", ["--cheap-visits=5", "--komi=6.2", "--match-every=0"])
def test_a_wrong_flag_is_named(command, flag):
    assert flag.partition("=")[0] in command(*loop(flag), expect=2).err
    assert not Path("my base").exists()
