"""What the evolved and the distilled memory's LightningModules share: the language model, testing and predicting."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch

from lightning_tasks.components.task import Task
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.files import atomic_write, reporting_write_errors
from lightning_tasks.datamodules.memory.module import MemoryDataModule
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.loggers.metrics_log import log_agreed
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cache.usage import over_layers
from lightning_tasks.memory.comparison import TITLES, matched_baselines
from lightning_tasks.memory.curve import Curve, format_curve, points, read_sizes
from lightning_tasks.memory.evaluator import Evaluator, Outcome
from lightning_tasks.memory.language_model import LanguageModel
from lightning_tasks.memory.metrics import Metrics, below
from lightning_tasks.memory.reading import Reader
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.storage.results import writing_result
from lightning_tasks.storage.run_folder import RunFolder

Batch = Sequence[Prompt]


def prediction(prompt: Prompt, outcome: Outcome) -> dict[str, Any]:
    return {
        "dataset": prompt.task,
        "index": prompt.number,
        "_id": prompt.name,
        "pred": outcome.text,
        "answers": list(prompt.answers),
        "all_classes": list(prompt.classes) or None,
        "score": None if math.isnan(outcome.score) else outcome.score,
        "cache_size": float(over_layers(outcome.usage)["cache_size"]),
    }


@contextmanager
def writing_lines(path: Path) -> Iterator[Callable[[Sequence[dict[str, Any]]], None]]:
    """Yield a function that takes a batch's predictions. The file appears once it is whole."""
    with atomic_write(path) as file:

        def write(lines: Sequence[dict[str, Any]]) -> None:
            text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            file.write(text.encode("utf-8", "backslashreplace"))

        yield write


class PruningTask(Task):
    """A subclass sets ``settings`` and ``language_model``, and has a ``policy`` that can be ``resized``."""

    headline_metrics: Sequence[str] = ("score", "cache_size")
    next_command = "test"
    predictions_name = "predictions.jsonl"
    writing_predictions = staticmethod(writing_lines)
    title: ClassVar[str]  # of its policy, in tables and figures
    _drawn_baselines: ClassVar[Sequence[str]] = ("recency", "h2o", "l2")
    settings: dict[str, Any]
    language_model: LanguageModel

    def __init__(self, cache_sizes: Sequence[float] | str | None) -> None:
        super().__init__()
        self._cache_sizes = None if cache_sizes is None else read_sizes(cache_sizes)
        self._warnings: set[str] = set()

    @property
    def policy(self) -> Any:
        raise NotImplementedError

    @property
    def reader(self) -> Reader:
        """It prunes a context before it sees the questions."""
        options = CacheOptions(self.settings.get("chunk_size", CacheOptions.chunk_size))
        return Reader(self.language_model, self.device, self._language_dtype, 0, options)

    @property
    def evaluator(self) -> Evaluator:
        return self.reader

    def check_data(self, datamodule: Any, stage: str) -> None:
        """Find the language model, and see that it can take the data's prompts."""
        self.language_model.tokenizer  # noqa: B018 - it is read, or raises
        longest = datamodule.longest(stage) if isinstance(datamodule, MemoryDataModule) else []
        for prompt in (*examples(datamodule, stage), *longest):
            self.language_model.request(prompt)

    def setup(self, stage: str) -> None:
        if self.trainer.precision not in ("32-true", "bf16-mixed"):
            raise InputError("trainer.precision: only the language model has one. Give it as model.dtype.")
        super().setup(stage)

    def on_test_epoch_start(self) -> None:
        self._start_evaluation()
        self._curve = Curve(self._test_sizes, self.policy.resized)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        self._curve.add(self.reader, prompts_of(batch))

    def on_test_epoch_end(self) -> None:
        log_agreed(self, found := below("test", self._curve.of_all_ranks().metrics()))
        if self._cache_sizes is not None and self.trainer.is_global_zero:
            self._draw_curve(found, RunFolder(Path(self.trainer.default_root_dir)).figures / "curve.png")

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> list[dict[str, Any]]:
        """For each prompt its answer, score and cache size."""
        return list(map(prediction, batch, self.evaluator.run(self.policy, prompts_of(batch))[0]))

    def format_results(self, results: Mapping[str, float]) -> str:
        if "test/full/score" in results:
            return format_curve(results, list(self._test_sizes), self.title)
        return super().format_results(results)

    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Which tokens of a validation prompt the solution and the baselines keep."""
        from lightning_tasks.memory.plots import draw_kept_tokens

        if not (prompts := examples(datamodule, "validate")[:1]):
            return []
        others = matched_baselines(self.policy, self.evaluator.run(self.policy, prompts)[0], prompts)
        policies = {self.title: self.policy} | {TITLES[name]: others[name] for name in self._drawn_baselines}
        return [draw_kept_tokens(self.evaluator, policies, prompts[0], folder / "kept.png")]

    @property
    def _language_dtype(self) -> torch.dtype:
        if (name := self.settings["dtype"]) == "auto":
            is_mixed = (trainer := internals.trainer_of(self)) is not None and trainer.precision == "bf16-mixed"
            name = "bfloat16" if is_mixed or self.device.type == "cuda" else "float32"
        return getattr(torch, name)

    @property
    def _test_sizes(self) -> dict[str, float]:
        """By what their metrics' names begin with."""
        sizes = self._cache_sizes
        return {"": self.policy.cache_size} if sizes is None else {f"at_{size:g}/": size for size in sizes}

    def _draw_curve(self, metrics: Metrics, path: Path) -> None:
        from lightning_tasks.memory.plots import draw_curve

        curves = {
            title: [(point["bytes"], point["score"], point["score_error"]) for point in own]
            for title, own in points(metrics, list(self._test_sizes), self.title).items()
        }
        try:
            with writing_result(path, in_run=True) as staged, reporting_write_errors(path):
                draw_curve(curves, (metrics["test/full/cache_bytes"], metrics["test/full/score"]), staged)
        except (RunFailed, InputError) as error:  # the table is still wanted
            warn(f"The curve was not drawn. {error}")
        else:
            echo(f"Picture: {display_path(path)}")

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warn(text)


def examples(datamodule: Any, stage: str) -> list[Prompt]:
    """The first prompt of each task, if the data is ours."""
    return datamodule.examples(stage) if isinstance(datamodule, MemoryDataModule) else []


def prompts_of(batch: Any) -> Batch:
    if not isinstance(batch, list | tuple) or not all(isinstance(prompt, Prompt) for prompt in batch):
        raise InputError("MemoryTask takes lists of lightning_tasks.memory.Prompt. Serve them with collate_fn=list.")
    return batch


def same_on_all_ranks(batch: Any) -> Batch:
    if any(other != batch for other in ranks.gather(prompts_of(batch))):
        raise InputError("MemoryTask needs the same prompts on all ranks. Set trainer.use_distributed_sampler false.")
    return batch
