"""The self-play loop's settings, and what they mean for each generation."""

import math

from lightning_tasks.core import checks
from lightning_tasks.core.config import Config, setting
from lightning_tasks.go.engine.games import SelfPlay

_GENERATIONS = 60
_GENERATIONS_ON_7X7 = 16
_FIRST_VISITS, _MOST_VISITS, _VISITS_OF_A_START = 16, 400, 48
_GENERATIONS_AT_FIRST_VISITS = 16
_FEWEST_GAMES, _ROUNDS_OF_GAMES = 50, 6
_FIRST_CHEAP_SHARE, _CHEAP_SHARE = 0.2, 0.6
_SAMPLES_PER_GAME = 120
_GATE_GAMES = 20
_OPPONENTS_APART = 4  # the factor between the generations of two opponents in a row


class LoopConfig(Config):
    """The settings of ``go loop`` that hold for one command."""

    generations: int | None = setting(None, at_least=1)
    """The total number of networks to train. The default is 60, or no limit with --time-limit."""
    time_limit: str | None = setting(None)
    """Begin no further stage after this time, given as seconds, 90m, 12h or HH:MM:SS."""
    games: int | None = setting(None, at_least=1)
    """The number of self-play games in each generation. The default is 50, or six times as many as the engine plays at
    once if that is more."""
    visits: int | None = setting(None, at_least=2)
    """The number of visits for a full search in self-play. The default is 16, or 48 with --from, and grows with the
    square root of the generation from the 16th on, up to 400."""
    cheap_share: float | None = setting(None, at_least=0, at_most=0.95)
    """The fraction of self-play moves that get a cheap search, and give no row. The default is 0.6, but 0.2 in the
    first 16 generations from nothing."""
    cheap_visits: int | None = setting(None, at_least=2)
    """The number of visits for a cheap search. The default is an eighth of --visits."""
    small_board_generations: int = setting(160, at_least=0)
    """The number of first generations that play on 7x7 and then on 8x8, if the loop starts from nothing and its board
    is larger. They take at most half of the generations and of the time limit."""
    min_rows: int = setting(2000, at_least=1)
    """The smallest window of rows to train on."""
    samples_per_generation: int | None = setting(None, at_least=1)
    """The number of rows to train on in each generation. The default is 120 for each of its games."""
    gate_games: int | None = setting(None, at_least=0)
    """The number of games that a new network plays against the best one. The default is 0, which accepts every
    network, or 20 with --from or --gate-score."""
    gate_visits: int | None = setting(8, at_least=1)  # None stands for as many as in self-play
    """The number of visits for each move of the gating games."""
    gate_score: float | None = setting(None, at_least=0, at_most=1)
    """The fraction of the points that a new network needs to be accepted. The default is 0.4, or 0.5 with --from."""
    opponent: str | None = setting(None)
    """The player against which the curve is measured: a model file, a run or gtp:COMMAND. The default is the network
    of --from, or else earlier networks of the loop."""
    match_every: int = setting(20, at_least=1)
    """The number of generations between two matches for the curve."""
    match_games: int = setting(40, at_least=0)
    """The number of games in a match for the curve."""
    match_visits: int = setting(8, at_least=1)
    """The number of visits for each move of a match for the curve."""
    final_games: int = setting(100, at_least=0)
    """The number of games in the match after the last generation."""

    def check(self) -> None:
        if self.cheap_visits is not None:
            checks.count("cheap_visits", self.cheap_visits, at_most=self.visits or _MOST_VISITS)

    @property
    def last_generation(self) -> int | None:
        """The generation after which the loop ends, or None if only the time limit ends it."""
        return _GENERATIONS if self.generations is None and self.time_limit is None else self.generations

    def games_for(self, at_once: int) -> int:
        """Return the games of a generation. It needs several rounds of them, as the batches run empty in the last."""
        return self.games or max(_FEWEST_GAMES, _ROUNDS_OF_GAMES * at_once)

    def samples_for(self, at_once: int) -> int:
        """Return the rows to train on in a generation, for an engine that plays so many games at once."""
        return self.samples_per_generation or _SAMPLES_PER_GAME * self.games_for(at_once)

    def self_play(self, generation: int, at_once: int, has_start: bool) -> SelfPlay:
        """Return a generation's self-play. A weak network gains more from further games than from deeper searches."""
        growth = math.sqrt(max(generation / _GENERATIONS_AT_FIRST_VISITS, 1))
        grown = min(round((_VISITS_OF_A_START if has_start else _FIRST_VISITS) * growth), _MOST_VISITS)
        visits, games = self.visits or max(grown, self.cheap_visits or 0), self.games_for(at_once)
        if (share := self.cheap_share) is None:  # at first it is rows that are scarce, and later the games' results
            share = _CHEAP_SHARE if has_start or growth > 1 else _FIRST_CHEAP_SHARE
        return SelfPlay(games=games, visits=visits, cheap_share=share, cheap_visits=self.cheap_visits)

    def board_for(self, generation: int, board_size: int, share_of_time: float) -> int:
        """Return the board of a generation's self-play, in a loop from nothing that has used this share of its time.

        The first things that a network learns hold on any board, and a small one teaches them faster. Its games
        are shorter, and on a CPU the engine convolves tiles of 4x4 points, of which 8x8 has four and 9x9 nine.
        """
        generations = min(self.small_board_generations, (self.last_generation or math.inf) / 2)
        if generation > generations or share_of_time >= 0.5:
            return board_size
        is_early = generation <= min(_GENERATIONS_ON_7X7, generations / 2) and share_of_time < 0.25
        return min(7 if is_early else 8, board_size)

    def games_at_gate(self, has_start: bool) -> int:
        """Return the length of the gating match. From nothing, a new network is nearly always the better one."""
        if self.gate_games is not None:
            return self.gate_games
        return _GATE_GAMES if has_start or self.gate_score is not None else 0

    def accepts(self, score: float, has_start: bool) -> bool:
        """Return whether a new network that scored this in the gating games replaces the best one.

        A short match is noisy, so the default is lenient, except after a trained start whose strength could be lost.
        """
        default = 0.5 if has_start else 0.4
        return score >= (default if self.gate_score is None else self.gate_score)

    def opponent_generation(self, generation: int) -> int:
        """Return the generation whose network this one plays for the curve.

        It is fixed beforehand. An opponent that was chosen by its results would have been lucky in them.
        """
        opponent, following = 1, self.match_every
        while following < generation:
            opponent, following = following, _OPPONENTS_APART * following
        return opponent
