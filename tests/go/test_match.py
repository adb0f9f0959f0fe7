import math
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lightning_tasks as lt
from benchmarks.short_runs.inputs import TINY_TRANSFORMER
from lightning_tasks.go.commands.networks import board_size_for
from lightning_tasks.go.engine import referee
from lightning_tasks.go.engine.games import Match, Result
from lightning_tasks.go.engine.process import Engine
from lightning_tasks.go.loop_record import LoopRecord
from tests.support import DATA, quick_go

TRAINED = DATA / "go/export/trained-b2c16-swa"


def test_a_known_result():
    result = Result(wins=70, losses=20, draws=10)
    assert result.score == 0.75 and result.elo == pytest.approx(400 * math.log10(3))
    # Wilson's interval for 75 of 100 is 0.657 to 0.825.
    assert result.elo_interval == pytest.approx((112.9, 268.8), abs=0.1)


@given(st.integers(0, 50), st.integers(0, 50), st.integers(1, 5))
def test_elo_lies_in_its_interval_and_changes_sign_with_the_side(wins, losses, draws):
    result, other = Result(wins, losses, draws), Result(losses, wins, draws)
    assert result.elo_interval[0] < result.elo < result.elo_interval[1]
    assert result.elo == pytest.approx(-other.elo, abs=1e-9)


def test_a_clean_sweep_has_no_upper_bound():
    assert str(Result(40, 0, 0)).endswith("Elo +759 (95%: +407 to +inf)")


@pytest.mark.engine
def test_a_match_keeps_its_games_and_counts_them_for_the_right_player(command):
    Path("a net #1").mkdir()
    shutil.copy(TRAINED / "model.bin.gz", "a net #1/Мой.BIN.GZ")
    options = ["--games=4", "--visits=2", "--board-size=5", "--threads=1"]
    # White cannot lose with this komi, and the colours alternate.
    out = command("go", "match", "a net #1/Мой.BIN.GZ", TRAINED / "model.ckpt", *options, "--komi=100").out
    assert "2 wins, 2 losses and 0 draws: win rate 50.0%, Elo +0" in out
    out = command("go", "match", TRAINED / "model.ckpt", "untrained", *options, "--komi=100", "--games=1").out
    (game,) = Path("matches/match-2.sgfs").read_text().splitlines()
    assert ("1 wins" if "PW[A]" in game else "1 losses") in out
    assert len(Path("matches/match-1.sgfs").read_text().splitlines()) == 4


@pytest.mark.engine
def test_a_model_file_that_the_engine_refuses(command):
    Path("cut.bin.gz").write_bytes((TRAINED / "model.bin.gz").read_bytes()[:7000])
    error = command("go", "match", "cut.bin.gz", TRAINED / "model.bin.gz", "--board-size=9", expect=1).err
    assert "katago match ended with status" in error and "A.bin.gz" in error


SCRIPTED = """import sys
moves, count = iter(sys.argv[2:]), sys.argv[1]
for line in sys.stdin:
    word = line.split()[0]
    if word == "clear_board":
        moves = iter(sys.argv[2:])
    answer = {"final_score": f"= {count}", "kgs-genmove_cleanup": "? unknown command"}.get(word, "=")
    print("= " + next(moves, "pass") if word == "genmove" else answer, end="\\r\\n\\r\\n", flush=True)
"""


def scripted(words):
    """A program that gives this count, and plays these moves."""
    Path("my player.py").write_text(SCRIPTED)
    return f"gtp:{shlex.quote(sys.executable)} -I -S 'my player.py' {words}"


@pytest.mark.parametrize(
    ("first", "second", "record"),
    [
        ("W+3 C3", "W+1 a1", "RE[W+3];B[cc];W[ae];B[];W[])"),
        ("B+9 A2 pass B1", "W+1 A1", "RE[B+24.5];B[ad];W[ae];B[];W[];B[be];W[];B[])"),
        ("B+4.5 C3", "none A1", "RE[B+4.5];B[cc];W[ae];B[];W[])"),
        ("B+9 C3", "W+1 A1", "RE[Void];B[cc];W[ae];B[];W[];B[];W[])"),
        ("0 C3", "0 resign", "RE[B+R];B[cc])"),
        ("0 C3", "0 C3", "RE[B+F];B[cc])"),
        ("0 F1", "0", "RE[W+F])"),
    ],
    ids=["agreed", "played out", "one counts", "disputed", "resigned", "occupied", "off the board"],
)
def test_how_a_game_between_programs_ends(command, monkeypatch, first, second, record):
    monkeypatch.setenv("PATH", "")
    _, out, err = command("go", "match", scripted(first), scripted(second), "--games=1", "--board-size=5", "--komi=.5")
    assert ("lost by an illegal move" in err) == ("+F" in record)
    assert Path("matches/match-1.sgfs").read_text().endswith(f"PB[A]PW[B]{record}\n")
    assert {"B": "1 wins", "W": "1 losses", "V": "1 draws"}[record[3]] in out


def test_dead_stones_are_never_counted_as_alive(command):
    players = scripted("none C3"), scripted("none A1")
    assert "neither answers final_score" in command("go", "match", *players, "--games=1", expect=1).err


def test_a_match_is_played_on_the_board_that_the_networks_know(command):
    Path("games.sgfs").write_text("(;SZ[7];B[aa];W[bb])(;SZ[7];B[cc];W[bb])")
    command("fit", *quick_go("--name=a", "--data.path=games.sgfs", "--data.pos_len=9", "--data.batch_size=2", steps=1))
    Path("base/models/a").mkdir(parents=True)
    LoopRecord(5).write(Path("base/loop.json"))
    exported = shutil.copy(TRAINED / "model.bin.gz", "base/models/a")
    assert (board_size_for(["runs/a", "untrained"]), board_size_for(["gtp:gnugo", exported])) == (7, 5)
    for players in (["runs/a", exported], [str(TRAINED / "model.bin.gz"), "gtp:gnugo"]):
        with pytest.raises(lt.InputError, match="--board-size"):
            board_size_for(players)


@pytest.mark.parametrize(
    ("backend", "games", "searchers"), [("Eigen(CPU)", 2, 1), ("CUDA", 128, 16), ("Metal", 128, 16)]
)
def test_an_engine_on_a_gpu_gets_enough_games_to_fill_its_batches(backend, games, searchers):
    Path("engine").write_text(f'#!/bin/sh\necho "Using {backend} backend"; [ $1 = version ] || cp "$3" seen.cfg')
    Path("engine").chmod(0o755)
    (engine := Engine("engine")).run("selfplay", Match(threads=1).game_settings(), [], Path.cwd())
    assert {f"numGameThreads = {games}", f"nnMaxBatchSize = {games}"} <= {*Path("seen.cfg").read_text().splitlines()}
    assert engine.games_at_once(threads=1) == games
    assert (engine.search_threads(threads=1, visits=400), engine.search_threads(threads=8, visits=1)) == (searchers, 1)


@pytest.mark.parametrize(
    ("program", "status", "message"),
    [
        ("no-such-program", 2, "cannot be started"),
        ("'open", 2, "has an open quote"),
        ("echo Welcome; touch made", 2, "said 'Welcome; touch made', which is not GTP"),
        ("sh -c 'echo no licence >&2'", 1, "no licence"),
        ("sh -c 'while read a; do printf \"? no model\\n\\n\"; done'", 1, "refuses `boardsize 9` (no model)"),
        ("sleep 60", 1, "gave no answer to `protocol_version` in time"),
    ],
)
def test_a_program_that_does_not_play(command, monkeypatch, program, status, message):
    monkeypatch.setattr(referee, "PATIENCE_SECONDS", 0.1 if "sleep" in program else 60)
    assert message in command("go", "match", f"gtp:{program}", scripted("0"), "--games=1", expect=status).err
    assert not Path("made").exists() and not Path("matches").exists()


@pytest.mark.engine
def test_a_network_against_go_play(command):
    play = f"gtp:{shlex.quote(sys.executable)} -m lightning_tasks go play {TRAINED}/model.bin.gz --visits 2 --threads 1"
    options = ["--games=2", "--visits=2", "--board-size=5", "--komi=100", "--threads=1"]
    assert "1 wins, 1 losses and 0 draws" in command("go", "match", TRAINED / "model.ckpt", play, *options).out
    assert "+F" not in Path("matches/match-1.sgfs").read_text()


def test_players_that_were_misnamed(command):
    assert "Give it as 'gtp:sh -c :'" in command("go", "match", "sh -c :", "gtp:sh", "--katago=/bin/sh", expect=2).err
    shutil.copy(TRAINED / "model.bin.gz", "net.bin (1).gz")
    assert "name must end in .bin.gz" in command("go", "play", "net.bin (1).gz", "--katago=/bin/sh", expect=2).err


def test_an_engine_that_is_too_old_for_a_transformer(command):
    network = lt.GoTask("b7c96h3tfrs", TINY_TRANSFORMER).network
    torch.save({"config": network.config, "model": network.state_dict()}, "net.ckpt")
    Path("old").write_text("#!/bin/sh\necho KataGo v1.16.4")
    Path("old").chmod(0o755)
    for arguments in (["play", "net.ckpt"], ["loop", "base", "--model.kind=b2c16-rnh"]):
        assert "needs KataGo 1.17 or later" in command("go", *arguments, "--katago=old", expect=2).err.splitlines()[-1]


def test_without_the_engine(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "katago: not found on PATH" in command("go", "match", "a", "b", expect=2).err
    assert "--katago: nowhere" in command("go", "loop", "base", "--katago=nowhere", expect=2).err
    assert not Path("base").exists()
