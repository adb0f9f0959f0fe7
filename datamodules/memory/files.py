"""Reading tasks in LongBench's format, their templates and their reference scores."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lightning_tasks.core.errors import InputError
from lightning_tasks.core.file_kinds import refuse_other_kind
from lightning_tasks.core.files import read_text
from lightning_tasks.datamodules.memory.prompts import Prompt, Scoring, task_name
from lightning_tasks.datamodules.tables import json_lines
from lightning_tasks.storage.stores import Folder

MAX_TASK_BYTES = 1_000_000_000
MAX_JSON_BYTES = 50_000_000
_FIELD = re.compile(r"\{(context|input)\}")


class Item(NamedTuple):
    """A prompt, and the text that it may share with others."""

    prompt: Prompt
    context: str


def task_files(path: Path) -> dict[str, Path]:
    """Return the file, or the .jsonl files in a folder or its ``data``, by task. A task is named after its file."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder. Check the path.")
    files = [path] if not path.is_dir() else _jsonl_in(path) or _jsonl_in(path / "data")
    if not files:
        raise InputError(
            f"{path}: holds no .jsonl file. Give a folder with one for each task, as LongBench's data, or for needle "
            "tasks one with .txt or .md files."
        )
    return {task_name(file.stem): file for file in files}


def read_task(path: Path, task: str, template: str, scoring: Scoring, needs_answers: bool) -> list[Item]:
    """Read a task's file. Its prompts are numbered from 0, without counting blank lines."""
    items: list[Item] = []
    for where, record in json_lines(read_text(path, MAX_TASK_BYTES, "a .jsonl file"), str(path)):
        fields = {key: "" if record.get(key) is None else record[key] for key in ("context", "input")}
        if not all(isinstance(text, str) for text in fields.values()) or not "".join(fields.values()).strip():
            raise InputError(f'{where}: needs text as "context" and "input", of which one may be empty.')
        if missing := sorted(set(_FIELD.findall(template)) - record.keys()):
            raise InputError(f'{where}: has no "{missing[0]}", which the template takes. Give it, if only as "".')
        answers, classes = _texts(record, "answers", where), _texts(record, "all_classes", where)
        if needs_answers and not any(answer.strip() for answer in answers):
            raise InputError(f'{where}: has no "answers". Give a list of them; only predict needs none.')
        if answers and scoring.metric == "class" and not classes:
            raise InputError(f'{where}: has no "all_classes", which the metric class chooses from. Give that list.')
        if scoring.metric == "number" and not all(re.search(r"\d", answer) for answer in answers):
            raise InputError(
                f"{where}: has an answer without digits, which the metric number needs. Give another metric."
            )
        text = _filled(template, fields)
        question = _filled(template.rpartition("{context}")[2], fields) if fields["context"].strip() else ""
        name = None if record.get("_id") is None else str(record["_id"])
        prompt = Prompt(task, len(items), text, tuple(filter(str.strip, answers)), scoring, classes, name=name)
        context = fields["context"] or fields["input"]
        items.append(Item(prompt._replace(question=question if question != text else ""), context))
    if not items:
        raise InputError(f"{path}: is empty. Give a JSON object on each line.")
    return items


def read_templates(path: Path) -> dict[str, str]:
    """Read a file of templates in the form of LongBench's dataset2prompt.json."""
    templates = _by_task(path, "a template with {context} and {input}")
    for task, template in templates.items():
        if not isinstance(template, str) or not _FIELD.search(template):
            raise InputError(f"{path}: the template of {task} must be a text with {{context}} or {{input}} in it.")
    return templates


class References:
    """The full cache's score on each prompt, from 0 to 1, as ``{"lb/TASK": {"NUMBER": score}}``."""

    def __init__(self, path: Path) -> None:
        self.path, self._tasks = path, _by_task(path, "the score of each prompt")

    def attached(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return all prompts of one task, each with the full cache's score."""
        task, remedy = prompts[0].task, "Without data.reference_path the scores are computed."
        scores = self._tasks.get(task)
        if not isinstance(scores, dict):
            raise InputError(f"{self.path}: has no score for each prompt of {task}. {remedy}")
        found = [scores.get(str(prompt.number)) for prompt in prompts]
        for prompt, score in zip(prompts, found, strict=True):
            if isinstance(score, bool) or not isinstance(score, int | float) or not 0 <= score <= 1:
                problem = "is missing" if score is None else f"is {score!r}, not a number from 0 to 1"
                raise InputError(f"{self.path}: the score of prompt {prompt.number} of {task} {problem}. {remedy}")
        if not any(found):
            raise InputError(
                f"{self.path}: all scores of {task} are 0, and nothing can be divided by that. Leave that task out, "
                "or give no data.reference_path."
            )
        return [prompt._replace(reference=score) for prompt, score in zip(prompts, found, strict=True)]


def _filled(template: str, fields: dict[str, str]) -> str:
    return _FIELD.sub(lambda found: fields[found[1]], template)


def _jsonl_in(folder: Path) -> list[Path]:
    return Folder(folder).paths([".jsonl"], recursive=False) if folder.is_dir() else []


def _by_task(path: Path, value: str) -> dict[str, Any]:
    """Read a JSON object whose keys are the names of tasks. ``value`` says in a message what its values should be."""
    text, remedy = read_text(path, MAX_JSON_BYTES, "a JSON file"), f"Give an object from each task's name to {value}."
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        refuse_other_kind(path, "JSON", text[:4096].encode(errors="replace"))
        problem = f"{error.msg} at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else "too large"
        raise InputError(f"{path}: is not JSON ({problem}). {remedy}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: is not a JSON object. {remedy}")
    return {task_name(name): entry for name, entry in content.items()}


def _texts(record: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    value = record.get(key)
    values = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(part, str | int | float) for part in values):
        raise InputError(f'{where}: "{key}" must be a list of texts.')
    return tuple(map(str, values))
