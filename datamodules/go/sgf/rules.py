"""The rule sets of Go that a game record or a match can name."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator


@dataclass(frozen=True)
class Rules:
    """A rule set. ``tax`` is 1 if the eyes of a seki score nothing, and 2 if no group's two eyes do."""

    ko: str  # simple, positional or situational
    territory: bool = False
    tax: int = 0
    suicide: bool = False
    free_stones: int | None = None  # White gets a point for each handicap stone beyond this number; None for no points
    komi: float = 7.5


RULES = {
    **dict.fromkeys(("japanese", "korean"), Rules("simple", territory=True, tax=1, komi=6.5)),
    "chinese": Rules("simple", free_stones=0),
    **dict.fromkeys(("aga", "bga", "french"), Rules("situational", free_stones=1)),
    **dict.fromkeys(("nz", "new-zealand"), Rules("situational", suicide=True, komi=7)),
    **dict.fromkeys(("tromp-taylor", "ing", "goe"), Rules("positional", suicide=True)),
}


def lower_case(name: object) -> object:
    return name.lower() if isinstance(name, str) else name


_Played = Literal["chinese", "japanese", "korean", "aga", "bga", "new-zealand", "tromp-taylor"]
# The types of settings that name rules, in any letter case. The engine knows only the first set by name.
EngineRuleName = Annotated[_Played, BeforeValidator(lower_case)]
RuleName = Annotated[Literal[_Played, "french", "nz", "ing", "goe"], BeforeValidator(lower_case)]
