"""What the tasks of the evolved and the distilled policy share: the language model, testing and predicting."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch

from lightning_tasks.components.task import BuiltInTask
from lightning_tasks.core.console import display_path, echo, warn
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.files import atomic_write, reporting_write_errors
from lightning_tasks.datamodules.memory.module import MemoryDataModule
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.datamodules.memory.spec import MemorySpec
from lightning_tasks.loggers.metrics_log import log_agreed, log_now
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cache.measures import over_layers
from lightning_tasks.memory.comparison import TITLES, Comparison, format_comparison, matched_baselines
from lightning_tasks.memory.config import PruningConfig
from lightning_tasks.memory.evaluator import Evaluator, Metrics, Outcome, below
from lightning_tasks.memory.language_model import LanguageModel
from lightning_tasks.memory.reading import Reader
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.storage.results import writing_result
from lightning_tasks.storage.run_folder import RunFolder

Batch = Sequence[Prompt]


def prediction(prompt: Prompt, outcome: Outcome) -> dict[str, Any]:
    """Return the line that ``predict`` writes for a prompt. LongBench's own scoring script reads its keys."""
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


class PruningTask(BuiltInTask):
    """A task that learns an eviction policy. A subclass sets ``language_model``, and has a ``policy`` to be resized."""

    config: PruningConfig
    headline_metrics: Sequence[str] = ("score", "cache_size")
    next_command = "test"
    predictions_name = "predictions.jsonl"
    writing_predictions = staticmethod(writing_lines)
    title: ClassVar[str]  # of its policy, in tables and figures
    _drawn_baselines: ClassVar[Sequence[str]] = ("recency", "h2o", "l2")
    language_model: LanguageModel
    _metrics: Metrics  # of the last training step

    @property
    def policy(self) -> Any:
        raise NotImplementedError

    @property
    def reader(self) -> Reader:
        """The evaluator that prunes a context before it sees the questions."""
        return Reader(self.language_model, self.device, self._language_dtype, 0, self._cache_options)

    @property
    def evaluator(self) -> Evaluator:
        return self.reader

    def adapt_to(self, spec: Any, stage: str) -> None:
        """Find the language model, and raise if it cannot take the data's prompts."""
        if isinstance(spec, MemorySpec):
            for prompt in (*spec.examples, *spec.longest):
                self.language_model.request(prompt)

    def setup(self, stage: str) -> None:
        if self.trainer.precision not in ("32-true", "bf16-mixed"):
            raise InputError("trainer.precision: only the language model has one. Give it as model.dtype.")
        super().setup(stage)

    def after_optimizer_step(self) -> None:
        log_now(self.trainer, self._metrics)

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        comparison = self._comparisons.setdefault("test", Comparison())
        comparison.add_at_sizes(self.reader, self.policy, prompts_of(batch), self._test_sizes, with_baselines=True)

    def on_test_epoch_end(self) -> None:
        log_agreed(self, found := below("test", self._comparisons["test"].of_all_ranks().metrics()))
        if self.config.cache_sizes is not None and self.trainer.is_global_zero:
            self._draw_curve(found, RunFolder(Path(self.trainer.default_root_dir)).figures / "curve.png")

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> list[dict[str, Any]]:
        """Return each prompt's answer, score and cache size."""
        return list(map(prediction, batch, self.evaluator.run(self.policy, prompts_of(batch))[0]))

    def format_results(self, results: Mapping[str, float]) -> str:
        if "test/full/score" in results:
            return format_comparison(results, list(self._test_sizes), self.title)
        return super().format_results(results)

    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Draw which tokens of a validation prompt the policy and the baselines keep."""
        from lightning_tasks.memory.plots import draw_kept_tokens

        if not isinstance(datamodule, MemoryDataModule):
            return []
        prompts = datamodule.examples("validate")[:1]
        others = matched_baselines(self.policy, self.evaluator.run(self.policy, prompts)[0], prompts)
        policies = {self.title: self.policy} | {TITLES[name]: others[name] for name in self._drawn_baselines}
        return [draw_kept_tokens(self.evaluator, policies, prompts[0], folder / "kept.png")]

    @property
    def _language_dtype(self) -> torch.dtype:
        if (name := self.config.dtype) == "auto":
            is_mixed = (trainer := internals.trainer_of(self)) is not None and trainer.precision == "bf16-mixed"
            name = "bfloat16" if is_mixed or self.device.type == "cuda" else "float32"
        return getattr(torch, name)

    @property
    def _test_sizes(self) -> dict[str, float]:
        """The cache sizes that ``test`` scores, by the prefix of their metrics."""
        return {f"at_{size:g}/": size for size in self.config.curve_sizes()} or {"": self.policy.cache_size}

    @property
    def _cache_options(self) -> CacheOptions:
        return CacheOptions()

    def _start_evaluation(self) -> None:
        self._comparisons: dict[str, Comparison] = {}  # by split

    def _draw_curve(self, metrics: Metrics, path: Path) -> None:
        from lightning_tasks.memory.plots import draw_curve

        try:
            with writing_result(path, in_run=True) as staged, reporting_write_errors(path):
                draw_curve(metrics, list(self._test_sizes), self.title, staged)
        except (RunFailed, InputError) as error:  # the table is still wanted
            warn(f"The curve was not drawn. {error}")
        else:
            echo(f"Figure: {display_path(path)}")


def prompts_of(batch: Any) -> Batch:
    if not isinstance(batch, list | tuple) or not all(isinstance(prompt, Prompt) for prompt in batch):
        raise InputError("MemoryTask takes lists of lightning_tasks.memory.Prompt. Serve them with collate_fn=list.")
    return batch


def same_on_all_ranks(batch: Any) -> Batch:
    if any(other != batch for other in ranks.gather(prompts_of(batch))):
        raise InputError("MemoryTask needs the same prompts on all ranks. Set trainer.use_distributed_sampler false.")
    return batch
