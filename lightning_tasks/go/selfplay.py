"""Self-play in the engine, set up for small networks on a CPU. No torch is imported."""

from dataclasses import dataclass
from pathlib import Path

from lightning_tasks.core import checks
from lightning_tasks.go.engine import Engine, thread_settings
from lightning_tasks.go.match import RULES, fair_komi

# Ways of varying games that pay only in long runs, each of which the engine wants to be told about.
_UNUSED_PROBABILITIES = (
    *("cheapSearchProb", "cheapSearchTargetWeight", "earlyForkGameProb", "forkGameProb", "sekiForkHackProb"),
    *("compensateAfterPolicyInitProb", "forkCompensateKomiProb", "sgfCompensateKomiProb", "sidePositionProb"),
    *("handicapAsymmetricPlayoutProb", "normalAsymmetricPlayoutProb", "minAsymmetricCompensateKomiProb"),
    *("policySurpriseDataWeight", "valueSurpriseDataWeight", "estimateLeadProb", "earlyForkGameExpectedMoveProp"),
)


@dataclass(frozen=True)
class SelfPlay:
    """Every move is searched alike and becomes a row. The rules are those of a match."""

    games: int
    visits: int
    board_size: int
    threads: int

    def __post_init__(self) -> None:
        checks.count("--games", self.games)
        checks.count("--visits", self.visits, at_least=2)

    def play(self, engine: Engine, base: Path) -> None:
        """With the newest network in ``base/models``, or at random if there is none, into ``base/selfplay``."""
        arguments = ["-models-dir", "models", "-output-dir", "selfplay", "-max-games-total", str(self.games)]
        engine.run("selfplay", self._settings(), arguments, base)

    def _settings(self) -> dict[str, object]:
        return {
            **thread_settings(self.threads),
            **RULES,
            **dict.fromkeys(_UNUSED_PROBABILITIES, 0),
            **dict.fromkeys(("forkGameMinChoices", "forkGameMaxChoices", "earlyForkGameMaxChoices"), 1),
            "dataBoardLen": self.board_size,
            "bSizes": self.board_size,
            "maxMovesPerGame": 4 * self.board_size**2,
            # Small files, so that a kill loses few games.
            "maxRowsPerTrainFile": 2000,
            "firstFileRandMinProp": 1.0,
            "maxDataQueueSize": 200,
            "maxVisits": self.visits,
            "cheapSearchVisits": self.visits,
            "reduceVisits": False,
            "reduceVisitsThreshold": 0.9,
            "reduceVisitsThresholdLookback": 3,
            "reducedVisitsMin": self.visits,
            "reducedVisitsWeight": 1.0,
            "maxAsymmetricRatio": 1.0,
            "switchNetsMidGame": False,
            "fancyKomiVarying": False,
            # Variety: in komi, in the opening, in the moves searched and in the move chosen.
            "komiMean": fair_komi(self.board_size),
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
