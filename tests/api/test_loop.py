import json
import random
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from lightning_tasks.cli.main import main
from tests.processes import Job

pytestmark = [pytest.mark.slow, pytest.mark.engine]
SMALL = ["--board-size=5", "--games=6", "--visits=4", "--min-rows=100", "--samples-per-generation=256", "--threads=1"]
SMALL += ["--gate-games=2", "--final-games=2"]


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
    assert (base / "train/loop/checkpoint.ckpt").exists() and (base / "elo.png").read_bytes().startswith(b"\x89PNG")


def test_from_nothing_and_then_further(command):
    users = [Path("my base/shuffleddata", name) for name in "abcd"]
    for folder in users:
        folder.mkdir(parents=True)
    command(*loop("--generations=2", "--model.kind=b2c16-fson"))
    assert_whole(2)
    assert {path.parent.name for path in Path("my base/selfplay").glob("*/tdata")} == {
        "random",
        record()["networks"][0]["name"],
    }
    before = record()["networks"]
    assert "Finished 2 generations" in command(*loop("--generations=2")).out
    assert "time limit" in command(*loop("--generations=3", "--time-limit=0.0001")).out
    command(*loop("--generations=3"))
    assert_whole(3)
    assert record()["networks"][:2] == before
    assert all(folder.exists() for folder in users)
    assert "model.kind was b2c16-fson" in command(*loop("--model.kind=b4c32"), expect=2).err
    assert "plays on 5" in command(*loop("--board-size=7"), expect=2).err


def test_killed_in_every_stage_it_goes_on():
    moments = random.Random(0)
    for stage in ("selfplay", "shuffle", "train", "export", "gate", "train"):
        job = Job(main, loop("--generations=99"))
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


def test_a_network_that_the_engine_cannot_run_is_refused_before_any_game(command):
    assert "no elu activation" in command(*loop("--model.kind=b2c16-elu"), expect=2).err
    assert "at least one batch" in command(*loop("--min-rows=5"), expect=2).err
    assert not Path("my base").exists()
