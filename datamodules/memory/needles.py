"""Needle tasks: made-up facts in a passage of real prose, and a question about each."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from lightning_tasks.datamodules.memory.prompts import Prompt, Scoring
from lightning_tasks.datamodules.memory.prose import SENTENCE_END, Prose

DEFAULT_WORDS = 175  # about 250 tokens
SUBJECTS = (  # noqa: SIM905
    "bakery bridge castle chapel farm ferry forge gallery harbour hotel inn lighthouse "
    "market museum orchard palace quarry school shipyard station tavern theatre vineyard workshop"
).split()
_MONTHS = "January February March April May June July August September October November December"
_TOWNS = "Athens Bergen Cairo Denver Dublin Geneva Glasgow Havana Kyoto Lima Lisbon Madrid Naples Oslo Sydney Vienna"
_FIRST_NAMES = "Alma Boris Clara Dennis Edith Felix Greta Hugo Irene Jonas Karen Leon Marta Oscar Paula Victor"
_SURNAMES = "Abbott Barlow Conway Dalton Ellis Fisher Garner Holt Ingram Keller Lowell Mercer Novak Porter Reyes Sutton"
_WORDS = (
    "anchor basket blanket butter candle carpet cherry copper cotton feather ginger hammer honey jacket kettle ladder "
    "lemon marble meadow mirror napkin onion pencil pepper pillow ribbon saddle shadow silver thunder velvet walnut"
)
Draws = np.random.Generator


def _one_of(words: str, draws: Draws) -> str:
    return str(draws.choice(words.split()))


class _Kind(NamedTuple):
    question: str
    lead: str  # with the value, it is the needle
    value: Callable[[Draws], str]
    new_tokens: int


KINDS = {
    "dates": _Kind(
        "When does the {} open?",
        "The {} opens on",
        lambda draws: f"{_one_of(_MONTHS, draws)} {draws.integers(10, 29)}",
        5,
    ),
    "codes": _Kind(
        "Which letters are painted on the {}?",
        "The letters painted on the {} are",
        lambda draws: "".join(draws.choice(list("BCDFGHKLMNPQRSTVWXZ"), 4)),
        5,
    ),
    "towns": _Kind(
        "Where does the builder of the {} come from?",
        "The builder of the {} comes from",
        lambda draws: _one_of(_TOWNS, draws),
        4,
    ),
    "numbers": _Kind(
        "What is the account number of the {}?",
        "The account number of the {} is",
        lambda draws: str(draws.integers(10_000, 100_000)),
        7,
    ),
    "names": _Kind(
        "Who is the keeper of the {}?",
        "The keeper of the {} is called",
        lambda draws: f"{_one_of(_FIRST_NAMES, draws)} {_one_of(_SURNAMES, draws)}",
        6,
    ),
    "words": _Kind(
        "What is the secret word for the {}?", "The secret word for the {} is", lambda draws: _one_of(_WORDS, draws), 4
    ),
}


def needle_prompts(kinds: Sequence[str], prose: Prose, words: int | None, needles: int, draws: Draws) -> list[Prompt]:
    """Return the questions on one context of ``words`` words, needles included. Each one's task is its kind."""
    subjects, tasks = draws.permutation(SUBJECTS)[:needles].tolist(), cycle(draws.permutation(kinds).tolist())
    prompts = []
    for subject, task in zip(subjects, tasks, strict=False):
        kind = KINDS[task]
        question, lead, answer = "\n\n" + kind.question.format(subject), kind.lead.format(subject), kind.value(draws)
        prompt = Prompt(task, -1, "", (answer,), Scoring("contains", kind.new_tokens), lead=lead)
        prompts.append(prompt._replace(evidence=f"{lead} {answer}.", question=question))
    passage = prose.passage(max((words or DEFAULT_WORDS) - sum(len(p.evidence.split()) for p in prompts), 1), draws)
    starts = [0, *(place for place, word in enumerate(passage[:-1], 1) if SENTENCE_END.search(word))]
    for prompt, place in zip(prompts, draws.choice(starts, needles), strict=True):
        passage[place] = f"{prompt.evidence} {passage[place]}"
    context = "".join(passage).rstrip()
    return [prompt._replace(text=context + prompt.question) for prompt in prompts]
