"""``memory generate``: from a run and a prompt to an answer."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_tasks.api.lightning_context import quiet_lightning
from lightning_tasks.api.loaded_model import load_model, load_named_model
from lightning_tasks.components.devices import chosen_device
from lightning_tasks.core import checks
from lightning_tasks.core.console import aside, display_path, echo, warn
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike, absolute, reporting_write_errors
from lightning_tasks.datamodules.memory.prompts import Prompt, Scoring
from lightning_tasks.memory.cache.usage import over_layers
from lightning_tasks.memory.design import OPERATION
from lightning_tasks.memory.original import read_memory
from lightning_tasks.memory.task import MemoryTask
from lightning_tasks.settings.options import ConfigSources

_USUAL_NEW_TOKENS = 64


def generate(
    text: str,
    source: PathLike,
    overrides: Mapping[str, Any],
    max_new_tokens: int | None = None,
    chat: bool | None = None,
    picture: PathLike | None = None,
    device: str = "auto",
) -> str:
    """Print the greedy answer, and all else on stderr. ``chat`` defaults to what the run was evolved with."""
    checks.optional_count("max_new_tokens", max_new_tokens)
    if picture is not None and Path(picture).suffix.lower() != ".png":
        raise SettingError("picture", f"{picture} does not end in .png. Give such a file.")
    with aside():
        task, was_chat = _find_task(source, overrides)
        task.to(chosen_device(device, would_gain=not task.language_model.is_demo))
        language, evaluator = task.language_model, task.evaluator
        scoring = Scoring("f1", max_new_tokens or (1 if language.is_demo else _USUAL_NEW_TOKENS))
        prompt = Prompt("the prompt", 0, text, (), scoring, uses_chat_template=was_chat if chat is None else chat)
        tokens = len(language.request(prompt).tokens)
        if tokens + scoring.new_tokens >= language.config.max_position_embeddings:
            warn(f"the model has room for {tokens:,} tokens of the prompt, so any more are cut from its middle.")
        language.model(evaluator.device, evaluator.dtype)
    started = time.monotonic()
    outcome = evaluator.run(task.policy, [prompt])[0][0]
    echo(outcome.text)
    with aside():
        usage, seconds = over_layers(outcome.usage), time.monotonic() - started
        echo(f"Prompt: {tokens:,} tokens. Cache at the end: {usage['final_cache_size']:,.0f}. Time: {seconds:.1f} s")
        if picture is not None:
            from lightning_tasks.memory.plots import draw_kept_tokens

            with reporting_write_errors(path := absolute(picture)):
                echo(f"Wrote {display_path(draw_kept_tokens(evaluator, {'evolved': task.policy}, prompt, path))}")
    return outcome.text


def _find_task(source: PathLike, overrides: Mapping[str, Any]) -> tuple[MemoryTask, bool]:
    """Also whether its run used the chat template."""
    path = absolute(source)
    with quiet_lightning():
        is_file = path.is_file() and path.suffix.lower() not in (".yaml", ".yml")
        if is_file and (saved := read_memory(path)).kind != "run":
            if saved.kind == "original" and "model.language_model" not in overrides:
                raise InputError(f"{source}: does not say which model it is for. Add --model.language_model NAME.")
            own = [("model.class_path", "MemoryTask"), ("model.init_from", str(path))]
            # Given outright, each can be overridden alone.
            own += [(f"model.{key}", saved.settings[key]) for key in OPERATION if key in saved.settings]
            loaded = load_model(ConfigSources.of([], [*own, *overrides.items()]), None, "auto")
        else:
            loaded = load_named_model(source, "memory.yaml", "auto", overrides)
    if not isinstance(loaded.task, MemoryTask):
        raise InputError(f"{source}: is a run of {type(loaded.task).__name__}. Give one of memory.yaml.")
    data = loaded.settings.sections.get("data")
    same_model = "model.language_model" not in overrides
    return loaded.task, bool(same_model and data is not None and data.values.get("chat_template"))
