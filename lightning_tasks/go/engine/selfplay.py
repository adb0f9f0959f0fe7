"""Self-play in the engine, set up for small networks on a CPU. No torch is imported."""

from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.core.config import Config, setting
from lightning_tasks.go.engine.match import Match
from lightning_tasks.go.engine.process import Engine

# Ways of varying games that pay only in long runs, each of which the engine's config must have.
_UNUSED_PROBABILITIES = (
    *("cheapSearchTargetWeight", "earlyForkGameProb", "forkGameProb", "sekiForkHackProb"),
    *("compensateAfterPolicyInitProb", "forkCompensateKomiProb", "sgfCompensateKomiProb", "sidePositionProb"),
    *("handicapAsymmetricPlayoutProb", "normalAsymmetricPlayoutProb", "minAsymmetricCompensateKomiProb"),
    *("policySurpriseDataWeight", "valueSurpriseDataWeight", "estimateLeadProb", "earlyForkGameExpectedMoveProp"),
)


class SelfPlay(Config):
    """One generation of self-play.

    A cheap search gives no training row. It only moves the game on, so that the same time yields more games for the
    value head to learn from.
    """

    games: int = setting(120, at_least=1)
    """The number of self-play games in each generation."""
    visits: int = setting(48, at_least=2)
    """The number of visits for a full search in self-play, and for each move of the final match."""
    cheap_share: float = setting(0.5, at_least=0, at_most=0.95)
    """The fraction of self-play moves that get a cheap search, and give no row."""
    cheap_visits: int | None = setting(None, at_least=2)
    """The number of visits for a cheap search. The default is a sixth of --visits."""

    def check(self) -> None:
        if self.cheap_visits is not None:
            checks.count("cheap_visits", self.cheap_visits, at_most=self.visits)

    def play(self, engine: Engine, match: Match, base: Path) -> None:
        """Play into ``base/selfplay`` with the newest network in ``base/models``, or at random if there is none.

        The board, the rules, the komi and the threads are those of ``match``.
        """
        arguments = ["-models-dir", "models", "-output-dir", "selfplay", "-max-games-total", str(self.games)]
        engine.run("selfplay", self._settings(match), arguments, base)

    def _settings(self, match: Match) -> dict[str, object]:
        cheap_visits = self.cheap_visits or max(self.visits // 6, 2)
        return {
            **match.game_settings(),
            **dict.fromkeys(_UNUSED_PROBABILITIES, 0),
            **dict.fromkeys(("forkGameMinChoices", "forkGameMaxChoices", "earlyForkGameMaxChoices"), 1),
            "dataBoardLen": match.board_size,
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
            "maxAsymmetricRatio": 1.0,
            "switchNetsMidGame": False,
            "fancyKomiVarying": False,
            # Variety: in komi, in the opening, in the moves searched and in the move chosen.
            "komiStdev": 2.0,
            "initGamesWithPolicy": True,
            "policyInitAreaProp": 0.04,
            "rootNoiseEnabled": True,
            "rootDesiredPerChildVisitsCoeff": 2.0,
            "rootPolicyTemperatureEarly": 1.25,
            "rootPolicyTemperature": 1.1,
            "chosenMoveTemperatureEarly": 0.75,
            "chosenMoveTemperature": 0.15,
        }
