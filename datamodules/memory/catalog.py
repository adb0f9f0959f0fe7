"""The known tasks: how those of LongBench and ChouBun are asked and scored, and the names of the generated ones."""

from lightning_tasks.datamodules.memory.prompts import Scoring

_PREFIXES = ("lb/", "choubun/")  # as in evo-memory's configs and reference files
_TASKS = {
    "narrativeqa qasper": Scoring("f1", 128),
    "multifieldqa_en": Scoring("f1", 64),
    "hotpotqa 2wikimqa musique": Scoring("f1", 32),
    "triviaqa": Scoring("f1", 32, first_line=True),
    "multifieldqa_zh": Scoring("f1", 64, "chinese"),
    "wiki_qa edinet_qa corp_sec_qa": Scoring("f1", 64, "japanese"),
    "gov_report qmsum multi_news": Scoring("rouge_l", 512),
    "samsum": Scoring("rouge_l", 128, first_line=True),
    "dureader": Scoring("rouge_l", 128, "chinese"),
    "vcsum": Scoring("rouge_l", 512, "chinese"),
    "corp_sec_sum": Scoring("rouge_l", 128, "japanese"),
    "trec lsht": Scoring("class", 64, first_line=True),
    "passage_count passage_retrieval_en passage_retrieval_zh": Scoring("number", 32),
    "lcc repobench-p": Scoring("code", 64),
}
SCORINGS = {name: scoring for names, scoring in _TASKS.items() for name in names.split()}
OWN_TASKS_NEW_TOKENS = 64

_QUESTION = "{context}\n\nQuestion: {input}\nShort answer:"
_TEMPLATES_BY_TASKS = {
    "gov_report multi_news vcsum corp_sec_sum": "{context}\n\nA summary of the text above, in its language:",
    "qmsum dureader": "{context}\n\nQuestion: {input}\nAnswer:",
    "trec lsht triviaqa samsum": "{context}\n{input}",  # their contexts are worked examples
    "passage_count": "{context}\n\nSome of the paragraphs above are repeats. The number of different ones is",
    "passage_retrieval_en passage_retrieval_zh": "{context}\n\nThis sums up one of the paragraphs above: {input}\n"
    "The number of that paragraph is",
    "lcc repobench-p": "{context}{input}",
}
_TEMPLATES = {name: template for names, template in _TEMPLATES_BY_TASKS.items() for name in names.split()}
# What the task ``needles`` mixes, so that a test asks for kinds of fact that have chosen nothing.
TRAINING_KINDS, TEST_KINDS = ("dates", "codes", "towns"), ("numbers", "names", "words")
GENERATED_TASKS = ("demo", "passkey", "key_values", "needles", *TRAINING_KINDS, *TEST_KINDS)


def task_name(name: str) -> str:
    """Return a task's name in lower case, without the benchmark in front."""
    name = name.strip().lower()
    return next((name.removeprefix(prefix) for prefix in _PREFIXES if name.startswith(prefix)), name)


def base_name(task: str) -> str:
    """Return the task whose template and metric apply, such as ``hotpotqa`` for LongBench-E's ``hotpotqa_e``."""
    return task.removesuffix("_e") if task.removesuffix("_e") in SCORINGS else task


def default_template(task: str) -> str:
    return _TEMPLATES.get(base_name(task), _QUESTION)
