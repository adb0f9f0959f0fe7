"""A prompt with what is needed to score an answer to it. A batch is a list of them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Scoring(NamedTuple):
    """How a task's answers are made and scored.

    Args:
        metric: One of ``answer_metrics.METRICS``.
        new_tokens: The length of the longest answer in tokens.
        language: chinese or japanese, if the metric needs the text to be segmented into words.
        first_line: Whether only the answer's first line counts.
    """

    metric: str
    new_tokens: int
    language: str | None = None
    first_line: bool = False


class Prompt(NamedTuple):
    """One item of a task.

    Args:
        task: The task's name.
        number: The prompt's line in the task's file, from 0. It is negative for a generated prompt that is used only
            once.
        text: The prompt, with its template filled in.
        answers: The correct answers.
        scoring: How an answer is decoded and scored.
        classes: The classes that a classification chooses from.
        lead: The beginning of the answer, which the model continues.
        evidence: The part of the text that holds the answer, if known.
        uses_chat_template: Whether to put the text into the model's chat template. With None, that is done if it has
            one.
        max_tokens: The most tokens of the prompt with its answer. A longer prompt loses its middle, and with None it is
            refused.
        reference: The full cache's score, if a file gave it.
        name: The file's ``_id``.
        question: The end of the text, after its context. A policy may have to prune without seeing it.
    """

    task: str
    number: int
    text: str
    answers: tuple[str, ...]
    scoring: Scoring
    classes: tuple[str, ...] = ()
    lead: str = ""
    evidence: str = ""
    uses_chat_template: bool | None = False
    max_tokens: int | None = None
    reference: float | None = None
    name: str | None = None
    question: str = ""


def by_task(prompts: Sequence[Prompt]) -> dict[str, list[int]]:
    """Return the indices of each task's prompts."""
    places = defaultdict(list)
    for place, prompt in enumerate(prompts):
        places[prompt.task].append(place)
    return dict(places)
