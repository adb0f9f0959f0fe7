"""Retrieval tasks that are made as they are needed: a few facts in a long text, and then a question about one."""

import numpy as np

from lightning_tasks.datamodules.memory.prompts import Prompt, Scoring

_FACTS = {"passkey": 1, "key_values": 3}
DEFAULT_WORDS = {"demo": 127} | dict.fromkeys(_FACTS, 200)
_THINGS = "attic barn cellar garage garden kitchen library mill office shed stable tower"
_SENTENCE_PARTS = (
    "A farmer,The baker,An old sailor,The teacher,A young child,The doctor,A tired horse,The painter,A grey cat,"
    "The miller",
    "walked past,looked at,waited near,talked about,came back from,slept beside,ran towards,dreamed of",
    "the river,a stone bridge,the market,a green field,the forest,a small boat,the hill,a wooden fence,"
    "the lake,the road",
    "at dawn,in the rain,before supper,last winter,after the storm,on a cold day,all afternoon,once again",
)
FACTS_IN_A_TEXT = 4
ANIMALS = "ant bee cat dog elk fox hen owl".split()  # noqa: SIM905
COLOURS = "red blue green gold grey pink black white".split()  # noqa: SIM905
FILLERS = (  # noqa: SIM905
    "the a and of to in on at by for with from over under near past "
    "hill road tree river field stone cloud rain wind light path gate barn lake sand leaf"
).split()
START = "<start>"
VOCABULARY = [
    START,
    *FILLERS,
    *(f"{animal}={colour}" for animal in ANIMALS for colour in COLOURS),
    *(f"{animal}?" for animal in ANIMALS),
    *COLOURS,
]


def demo_text(words: int, draws: np.random.Generator) -> tuple[list[str], list[tuple[str, str]]]:
    """Return a text with four facts such as ``fox=red`` among filler words, and their questions and answers."""
    text = [FILLERS[index] for index in draws.integers(len(FILLERS), size=words)]
    animals = [ANIMALS[index] for index in draws.permutation(len(ANIMALS))[:FACTS_IN_A_TEXT]]
    colours = [COLOURS[index] for index in draws.integers(len(COLOURS), size=FACTS_IN_A_TEXT)]
    for place, animal, colour in zip(draws.permutation(words), animals, colours, strict=False):
        text[place] = f"{animal}={colour}"
    return text, [(f"{animal}?", colour) for animal, colour in zip(animals, colours, strict=True)]


def generated_prompt(task: str, number: int, words: int | None, draws: np.random.Generator) -> Prompt:
    """Return a new prompt with a context of ``words`` words, which a story rounds up to whole sentences."""
    words = words or DEFAULT_WORDS[task]
    if task == "demo":
        text, ((question, answer), *_) = demo_text(words, draws)
        evidence = f"{question[:-1]}={answer}"
        asked = " ".join([*text, question])
        return Prompt(task, number, asked, (answer,), Scoring("f1", 1), evidence=evidence, question=f" {question}")
    things = draws.permutation(_THINGS.split())[: _FACTS[task]].tolist()
    codes = (1000 + draws.choice(9000, len(things), replace=False)).tolist()
    facts = [f"The code for the {thing} is {code}." for thing, code in zip(things, codes, strict=True)]
    sentences, parts = list(facts), [part.split(",") for part in _SENTENCE_PARTS]
    words -= sum(len(fact.split()) for fact in facts)
    while words > 0:
        sentences.append(" ".join(choices[draws.integers(len(choices))] for choices in parts) + ".")
        words -= len(sentences[-1].split())
    story = " ".join(sentences[index] for index in draws.permutation(len(sentences)))
    question, lead = f"\n\nWhat is the code for the {things[0]}?", f"The code for the {things[0]} is"
    prompt = Prompt(task, number, story + question, (str(codes[0]),), Scoring("contains", 6), lead=lead)
    return prompt._replace(evidence=facts[0], question=question)
