"""The engine's own games: matches between two networks, their results, and self-play. No torch is imported."""

import math
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.errors import RunFailed, SettingError
from lightning_tasks.core.files import reporting_write_errors, write_text
from lightning_tasks.datamodules.go.sgf.rules import RULES, EngineRuleName, Rules
from lightning_tasks.go.engine.process import (
    MODEL_EXTENSIONS,
    Engine,
    EngineConfig,
    Running,
    gtp_settings,
    thread_settings,
)

GTP = "gtp:"  # in front of a player that is a program
_Z_95 = 1.96
_PLAYERS = ("A", "B")
_AREA_AND_SUPERKO = Rules("positional")
_CHOICE_OF_MOVES: dict[str, object] = {
    "allowResignation": False,  # a weak network's opinion of the game is worth nothing
    "resignThreshold": -1,
    "resignConsecTurns": 1,
    # Enough chance in the opening that the games differ.
    "chosenMoveTemperatureEarly": 0.6,
    "chosenMoveTemperature": 0.2,
}
# Ways of varying games that pay only in long runs, each of which the engine's config must have.
_UNUSED_PROBABILITIES = (
    *("cheapSearchTargetWeight", "earlyForkGameProb", "forkGameProb", "sekiForkHackProb"),
    *("compensateAfterPolicyInitProb", "forkCompensateKomiProb", "sgfCompensateKomiProb", "sidePositionProb"),
    *("handicapAsymmetricPlayoutProb", "normalAsymmetricPlayoutProb", "minAsymmetricCompensateKomiProb"),
    *("estimateLeadProb", "earlyForkGameExpectedMoveProp"),
)


def elo_of(score: float) -> float:
    """Return the rating difference at which a player expects this fraction of the points."""
    return math.copysign(math.inf, score - 0.5) if score in (0, 1) else 400 * math.log10(score / (1 - score))


@dataclass(frozen=True)
class Result:
    """A match's result from the first player's side. A game without a result counts as a draw."""

    wins: int
    losses: int
    draws: int

    @property
    def games(self) -> int:
        return self.wins + self.losses + self.draws

    @property
    def score(self) -> float:
        return (self.wins + self.draws / 2) / self.games

    @property
    def elo(self) -> float:
        """The Elo difference. A clean sweep counts as half a point short of one, so that it stays finite."""
        margin = 0.5 / max(self.games, 2)
        return elo_of(min(max(self.score, margin), 1 - margin))

    @property
    def elo_interval(self) -> tuple[float, float]:
        """The Elo differences at the ends of Wilson's 95% interval for the score."""
        prior = _Z_95**2 / self.games
        centre = (self.score + prior / 2) / (1 + prior)
        radius = math.sqrt(prior * (self.score * (1 - self.score) + prior / 4)) / (1 + prior)
        return elo_of(centre - radius if self.score > 0 else 0), elo_of(centre + radius if self.score < 1 else 1)

    @property
    def shown_elo(self) -> float:
        """The Elo difference for a curve. A clean sweep only bounds it, and is shown at that bound."""
        return self.elo if 0 < self.score < 1 else min(self.elo_interval, key=abs)

    def __str__(self) -> str:
        low, high = self.elo_interval
        return (
            f"{self.wins} wins, {self.losses} losses and {self.draws} draws: win rate {self.score:.1%}, "
            f"Elo {self.elo:+.0f} (95%: {low:+.0f} to {high:+.0f})"
        )


class Match(EngineConfig):
    """A match with equal visits and alternating colours."""

    games: int = setting(100, at_least=1)
    """The number of games to play."""
    visits: int = setting(32, at_least=1)
    """The number of visits for each move of a network."""
    board_size: int = setting(9, at_least=5, at_most=19)
    """The edge length of the board."""
    komi: float | None = setting(None, at_least=-150, at_most=150)
    """The komi. The default is a fair one for the board and the rules."""
    rules: EngineRuleName | None = setting(None)
    """The rules. The default is area scoring with positional superko and no suicide."""

    def check(self) -> None:
        if self.komi is not None and 2 * self.komi % 1:
            raise SettingError("komi", f"got {self.komi:g}; give a multiple of 0.5.")

    @property
    def actual_komi(self) -> float:
        """The given komi, or else a fair one. The first move is worth more on the smallest boards."""
        fair = {5: 24.0, 6: 4.0, 7: 9.0, 8: 10.0}.get(self.board_size, 6.0 if self._rules.territory else 7.0)
        return fair if self.komi is None else self.komi

    @property
    def _rules(self) -> Rules:
        return _AREA_AND_SUPERKO if self.rules is None else RULES[self.rules]

    def game_settings(self) -> dict[str, object]:
        """Return the settings for the engine's own games, in a match or in self-play."""
        return thread_settings(self.threads) | {
            "bSizes": self.board_size,
            "bSizeRelProbs": 1,
            "maxMovesPerGame": 4 * self.board_size**2,
            "komiMean": self.actual_komi,
            "koRules": self._rules.ko.upper(),
            "scoringRules": "TERRITORY" if self._rules.territory else "AREA",
            "taxRules": ("NONE", "SEKI", "ALL")[self._rules.tax],
            "multiStoneSuicideLegals": self._rules.suicide,
            "hasButtons": False,
            "handicapProb": 0,
            "handicapCompensateKomiProb": 0,
        }

    def gtp_settings(self) -> dict[str, object]:
        """Return the settings for the engine as one player under our referee, which knows only the default rules."""
        rules = {"koRule": "POSITIONAL", "scoringRule": "AREA", "taxRule": "NONE", "multiStoneSuicideLegal": False}
        return gtp_settings(self.visits, 1) | rules | {"hasButton": False, "whiteHandicapBonus": 0} | _CHOICE_OF_MOVES

    def play(self, engine: Engine, first: Path, second: Path, records: Path) -> Result:
        """Play the two model files, and write the games to ``records``."""
        settings = self.game_settings() | {"numBots": 2, "numGamesTotal": self.games, "maxVisits": self.visits}
        with tempfile.TemporaryDirectory() as scratch:
            for index, (player, model) in enumerate(zip(_PLAYERS, (first, second), strict=True)):
                # The copies have plain names, since the engine's config cannot hold every path.
                name = player + next((end for end in MODEL_EXTENSIONS if model.name.lower().endswith(end)), ".bin.gz")
                shutil.copyfile(model, Path(scratch, name))
                settings |= {f"botName{index}": player, f"nnModelFile{index}": name}
            engine.run("match", settings | _CHOICE_OF_MOVES, ["-sgf-output-dir", "games"], Path(scratch))
            files = sorted(Path(scratch).glob("games/*.sgfs"))
            games = [line for path in files for line in path.read_text().splitlines()]
        if len(games) != self.games:
            raise RunFailed(f"The engine played {len(games)} of {self.games} games. Run the command again.")
        return saved_result(games, records)


def saved_result(games: list[str], records: Path) -> Result:
    """Write the games of players A and B, one SGF on each line, and return their result."""
    with reporting_write_errors(records):
        records.parent.mkdir(parents=True, exist_ok=True)
        write_text(records, "".join(f"{game}\n" for game in games))
    winners = [_winner(game) for game in games]
    return Result(winners.count("A"), winners.count("B"), winners.count(None))


def _winner(game: str) -> str | None:
    colour = re.search(r"RE\[([BW])\+", game)
    player = re.search(rf"P{colour[1]}\[(\w+)\]", game) if colour else None
    return player[1] if player else None


class SelfPlay(Config):
    """One generation of self-play.

    A cheap search gives no training row. It only moves the game on, so that the same time yields more games for the
    value head to learn from.
    """

    games: int = setting(120, at_least=1)
    """The number of self-play games in each generation."""
    visits: int = setting(48, at_least=2)
    """The number of visits for a full search."""
    cheap_share: float = setting(0.5, at_least=0, at_most=0.95)
    """The fraction of self-play moves that get a cheap search, and give no row."""
    cheap_visits: int | None = setting(None, at_least=2)
    """The number of visits for a cheap search. The default is an eighth of --visits."""

    def check(self) -> None:
        if self.cheap_visits is not None:
            checks.count("cheap_visits", self.cheap_visits, at_most=self.visits)

    def play(self, engine: Engine, match: Match, base: Path) -> None:
        """Play into ``base/selfplay`` with the newest network in ``base/models``, or at random if there is none.

        The board, the rules, the komi and the threads are those of ``match``.
        """
        self.start(engine, match, base, match.board_size).wait()

    def start(self, engine: Engine, match: Match, base: Path, pos_len: int) -> Running:
        """Start what ``play`` does, with rows whose tensors have the edge length ``pos_len``."""
        arguments = ["-models-dir", "models", "-output-dir", "selfplay", "-max-games-total", str(self.games)]
        return engine.start("selfplay", self._settings(match) | {"dataBoardLen": pos_len}, arguments, base)

    def _settings(self, match: Match) -> dict[str, object]:
        cheap_visits = self.cheap_visits or max(self.visits // 8, 2)
        return {
            **match.game_settings(),
            **dict.fromkeys(_UNUSED_PROBABILITIES, 0),
            **dict.fromkeys(("forkGameMinChoices", "forkGameMaxChoices", "earlyForkGameMaxChoices"), 1),
            # Small files, so that a kill loses few games.
            "maxRowsPerTrainFile": 2000,
            "firstFileRandMinProp": 1.0,
            "maxDataQueueSize": 200,
            "maxVisits": self.visits,
            "cheapSearchProb": self.cheap_share,
            "cheapSearchVisits": cheap_visits,
            # Once a game is decided, it is played out as cheaply.
            "reduceVisits": self.cheap_share > 0,
            "reduceVisitsThreshold": 0.9,
            "reduceVisitsThresholdLookback": 3,
            "reducedVisitsMin": cheap_visits,
            "reducedVisitsWeight": 0.1,
            # A position is written more often if the search or the result has surprised the network.
            "policySurpriseDataWeight": 0.5,
            "valueSurpriseDataWeight": 0.1,
            "maxAsymmetricRatio": 1.0,
            "switchNetsMidGame": False,
            "fancyKomiVarying": False,
            # Variety: in komi, in the opening, in the moves searched and in the move chosen.
            "komiStdev": 2.0,
            "initGamesWithPolicy": True,
            "policyInitAreaProp": 0.04,
            "rootNoiseEnabled": True,
            "rootPolicyTemperatureEarly": 1.25,
            "rootPolicyTemperature": 1.1,
            "chosenMoveTemperatureEarly": 0.75,
            "chosenMoveTemperature": 0.15,
            # A young network judges the score better than the result, so the search gives the score more weight.
            "staticScoreUtilityFactor": 0.3,
            "dynamicScoreUtilityFactor": 0.7,
            "dynamicScoreCenterZeroWeight": 0.25,
            "dynamicScoreCenterScale": 0.5,
            "rootEndingBonusPoints": 0.5,
            "cpuctExploration": 1.1,
            "cpuctExplorationLog": 0.0,
            "useNonBuggyLcb": True,
        }
