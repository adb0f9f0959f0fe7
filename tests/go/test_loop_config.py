"""What the loop's settings mean for each generation, and its record."""

import json
from pathlib import Path

import pytest

from lightning_tasks.go.engine.games import Result
from lightning_tasks.go.loop_config import LoopConfig
from lightning_tasks.go.loop_record import LoopRecord


def test_visits_grow_unless_they_are_given():
    def visits(config, has_start=False):
        return [config.self_play(generation, 4, has_start).visits for generation in (1, 16, 64, 10**6)]

    assert visits(LoopConfig()) == [16, 16, 32, 400]
    assert visits(LoopConfig(), has_start=True) == [48, 48, 96, 400]
    assert visits(LoopConfig(visits=24)) == [24] * 4
    assert visits(LoopConfig(cheap_visits=20)) == [20, 20, 32, 400]


def test_cheap_searches_are_few_at_first():
    configs = LoopConfig(), LoopConfig(cheap_share=0)
    shares = [config.self_play(generation, 4, False).cheap_share for config in configs for generation in (16, 17)]
    assert shares == [0.2, 0.6, 0, 0]


def test_a_generation_is_as_large_as_the_engine_needs():
    sizes = [(LoopConfig().games_for(at_once), LoopConfig().samples_for(at_once)) for at_once in (4, 128)]
    assert sizes == [(50, 6000), (768, 92_160)]
    assert LoopConfig(games=10).samples_for(128) == 1200


def test_small_boards_take_at_most_half_of_a_loop():
    timed = LoopConfig(time_limit="1h", small_board_generations=40)
    assert [timed.board_for(generation, 9, 0) for generation in (1, 16, 17, 40, 41)] == [7, 7, 8, 8, 9]
    assert [timed.board_for(2, 19, share) for share in (0.1, 0.3, 0.5)] == [7, 8, 19]
    assert [LoopConfig(generations=4).board_for(generation, 9, 0) for generation in (1, 2, 3)] == [7, 8, 9]
    assert timed.board_for(1, 5, 0) == 5 and LoopConfig(small_board_generations=0).board_for(1, 9, 0) == 9


def test_only_a_start_or_a_flag_brings_the_gate():
    assert (LoopConfig().games_at_gate(False), LoopConfig().games_at_gate(True)) == (0, 20)
    assert (LoopConfig(gate_score=0.6).games_at_gate(False), LoopConfig(gate_games=0).games_at_gate(True)) == (20, 0)


def test_opponents_are_fixed_by_the_generation():
    opponents = [LoopConfig().opponent_generation(generation) for generation in (2, 20, 21, 80, 100, 320, 340)]
    assert opponents == [1, 1, 20, 20, 80, 80, 320]


@pytest.mark.parametrize("version", [1, 2])
def test_of_an_earlier_curve_only_the_direct_match_is_kept(version):
    final = {"name": "b", "opponent": "a", "games": 4, "wins": 3, "losses": 1, "draws": 0, "elo": 191, "seconds": 120}
    networks = [{"name": name, "accepted": True, "elo": 500, "seconds": 60} for name in "ab"]
    old = {"board_size": 9, "format_version": version, "recipe": "go-loop.yaml", "networks": networks}
    Path("loop.json").write_text(json.dumps(old | {"final_match": final}))
    record = LoopRecord.read(Path("loop.json"))
    assert record.curves() == {"generation 1": [(2, Result(3, 1, 0))]}
    assert LoopConfig(**record.flags).board_for(3, 9, 0) == 9
