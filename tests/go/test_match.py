import math
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_tasks.go.match import Result
from tests.support import DATA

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
    error = command("go", "match", "cut.bin.gz", TRAINED / "model.bin.gz", "--games=1", expect=1).err
    assert "katago match ended with status" in error and "A.bin.gz" in error


def test_without_the_engine(command, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "katago: not found on PATH" in command("go", "match", "a", "b", expect=2).err
    assert "--katago: nowhere" in command("go", "loop", "base", "--katago=nowhere", expect=2).err
    assert not Path("base").exists()
