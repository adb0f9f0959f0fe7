"""Self-play in the engine, set up for small networks on a CPU. No torch is imported."""

from dataclasses import dataclass
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.go.engine.match import Match
from lightning_tasks.go.engine.process import Engine

# Ways of varying games that pay only in long runs, each of which the engine wants to be told about.
_UNUSED_PROBABILITIES = (
    *("cheapSearchTargetWeight", "earlyForkGameProb", "forkGameProb", "sekiForkHackProb"),
    *("compensateAfterPolicyInitProb", "forkCompensateKomiProb", "sgfCompensateKomiProb", "sidePositionProb"),
    *("handicapAsymmetricPlayoutProb", "normalAsymmetricPlayoutProb", "minAsymmetricCompensateKomiProb"),
    *("policySurpriseDataWeight", "valueSurpriseDataWeight", "estimateLeadProb", "earlyForkGameExpectedMoveProp"),
)


@dataclass(frozen=True)
class SelfPlay:
    """The board, rules, komi and threads are those of ``match``.

    A cheap search only moves the game on, so that the same time gives more games for the value to learn from.
    """

    games: int
    visits: int
    match: Match
    cheap_share: float = 0.0
    cheap_visits: int | None = None

    def __post_init__(self) -> None:
        checks.count("--games", self.games)
        checks.count("--visits", self.visits, at_least=2)
        checks.number("--cheap-share", self.cheap_share, at_least=0, at_most=0.95)
        if self.cheap_visits is not None:
            checks.count("--cheap-visits", self.cheap_visits, at_least=2, at_most=self.visits)

    def play(self, engine: Engine, base: Path) -> None:
        """With the newest network in ``base/models``, or at random if there is none, into ``base/selfplay``."""
        arguments = ["-models-dir", "models", "-output-dir", "selfplay", "-max-games-total", str(self.games)]
        engine.run("selfplay", self._settings(), arguments, base)

    def _settings(self) -> dict[str, object]:
        cheap_visits = self.cheap_visits or max(self.visits // 6, 2)
        return {
            **self.match.game_settings(),
            **dict.fromkeys(_UNUSED_PROBABILITIES, 0),
            **dict.fromkeys(("forkGameMinChoices", "forkGameMaxChoices", "earlyForkGameMaxChoices"), 1),
            "dataBoardLen": self.match.board_size,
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
