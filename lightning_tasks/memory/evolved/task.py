"""The LightningModule that evolves an eviction policy for a frozen language model."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from lightning_tasks.core.config import takes
from lightning_tasks.core.console import warn
from lightning_tasks.core.errors import SettingError
from lightning_tasks.datamodules.memory.prompts import by_task
from lightning_tasks.datamodules.memory.spec import MemorySpec
from lightning_tasks.loggers.metrics_log import log_agreed
from lightning_tasks.memory.base import Batch, PruningTask, prompts_of, same_on_all_ranks
from lightning_tasks.memory.cache.attention import cache_shape
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cma import Search
from lightning_tasks.memory.comparison import Comparison
from lightning_tasks.memory.config import DEMO, INHERITED, MODEL_SETTINGS, Design, EvolvedWith, MemoryConfig
from lightning_tasks.memory.evaluator import Evaluator, below, scores_of
from lightning_tasks.memory.evolved.generation import DETAILS, Coefficients, Evolution
from lightning_tasks.memory.evolved.network import Layout, Scorer
from lightning_tasks.memory.evolved.policy import MemoryPolicy, solution_of
from lightning_tasks.memory.language_model import LanguageModel, ModelIdentity
from lightning_tasks.memory.original import read_memory
from lightning_tasks.runtime.counters import ValidateLastStep
from lightning_tasks.runtime.hooks import Exportable
from lightning_tasks.runtime.safe_checkpoint import has_new_scores

_MAX_PARAMETERS = 40_000  # whose covariance takes 6.4 GB


@dataclass
class Patience:
    """Counts the validations since the lowest loss. A change of the validated tasks restarts the count."""

    lowest: float = math.inf
    stale: int = 0
    tasks: list[str] = field(default_factory=list)

    def add(self, loss: float, tasks: list[str]) -> int:
        if loss < self.lowest or tasks != self.tasks:
            self.lowest, self.stale, self.tasks = float(loss), 0, tasks
        else:
            self.stale += 1
        return self.stale


class MemoryTask(PruningTask):
    """Evolves an eviction policy for a frozen language model. Each optimiser step is a generation of CMA-ES.

    A batch is a list of prompts, and in training every rank gets the same one.
    """

    config: MemoryConfig
    spec: EvolvedWith | None
    _workload, title = "memory", "evolved"

    @takes(MemoryConfig, EvolvedWith)
    def __init__(self, config: MemoryConfig, spec: EvolvedWith | None = None) -> None:
        saved = None if config.init_from is None else read_memory(config.init_from, config.init_weights)
        if saved is not None:
            spec = EvolvedWith(inherited={key: saved.settings[key] for key in INHERITED if key in saved.settings})
            config = config.changed(**saved.architecture(config.policy_settings(spec)))
        super().__init__(config, spec, started_from=saved)
        self.automatic_optimization = False
        settings = config.policy_settings(spec)
        self.language_model = LanguageModel(*(settings[key] for key in MODEL_SETTINGS))
        self.search = Search(self._first_mean(), config.sigma)
        if saved is not None:
            self.search.take(saved.state)
        self.settings_changed()
        self.coefficients = Coefficients()
        self._known_references: dict[str, float] = {}
        self._patience = Patience()
        self._has_warned = False

    def settings_changed(self) -> None:
        self.layout = self._layout()
        if self.layout.size != len(self.search.cma.mean):
            raise SettingError(
                "selection",
                f"the settings make {self.layout.size:,} parameters, and the search has {len(self.search.cma.mean):,}. "
                "Keep to learned_threshold or away from it, and unless the scorer is shared, to one kind of model.",
            )

    @property
    def policy(self) -> MemoryPolicy:
        """The current solution, for ``evicting``."""
        return solution_of(self.search, self.layout.design, self.config.evaluate)

    @property
    def evaluator(self) -> Evaluator:
        """The evaluator that prunes the whole prompt, and scores greedy answers by the task's metric."""
        batch_tokens = self.config.batch_tokens
        return Evaluator(self.language_model, self.device, self._language_dtype, batch_tokens, self._cache_options)

    def forward(self, features: Tensor) -> Tensor:
        """Return the solution's scores for (N, tokens, 25) features, or unshared (N, layers, KV heads, tokens, 25)."""
        return Scorer(self.layout, self.policy.parameters).to(features.device)(features)

    def describe(self) -> str:
        design = self.layout.design
        limit = "" if design.cache_size is None else f" to {design.cache_size:,}"
        return (
            f"{design.scorer.upper()} of {self.layout.size:,} parameters, pruning by {design.selection}{limit} every "
            f"{design.interval:,} tokens in {self.language_model.describe()}"
        )

    def adapt_to(self, spec: Any, stage: str) -> None:
        super().adapt_to(spec, stage)
        examples = spec.examples if isinstance(spec, MemorySpec) else ()
        is_unnamed = self.config.language_model is None and not (self.spec and self.spec.inherited)
        if is_unnamed and any(prompt.task != DEMO for prompt in examples):
            raise SettingError(
                "language_model", "the demonstration model knows 113 words, and so only its own task. Name a real one."
            )
        has_references = any(prompt.reference is not None for prompt in examples)
        if stage == "fit" and has_references and self.config.measure != "metric":
            raise SettingError("measure", "data.reference_path holds the metric's scores. Drop one of the two.")

    def unused_settings(self, stage: str) -> dict[str, str]:
        design, unused = self.layout.design, super().unused_settings(stage)
        if design.scorer != "bam":
            unused |= {key: "model.scorer is not bam" for key in design.names() if key.startswith("bam_")}
        if design.selection != "probabilistic":
            unused["temperature"] = "model.selection is not probabilistic"
        if stage == "fit" and self.config.candidates is None:
            unused["candidate_temperature"] = "there are no model.candidates"
        return unused

    def check_ranks(self, world_size: int) -> None:
        """Raise unless the population divides evenly, so that no rank waits for another that has more to do."""
        population, slices = self.config.population, self.config.population_slices
        if max(population, world_size) % min(population, world_size):
            remedy = f"Give a multiple or a divisor of {world_size}."
            raise SettingError("population", f"{population} individuals do not fit {world_size} ranks. {remedy}")
        if slices > 1 and (population % slices or slices % world_size):
            rule = f"divide the population of {population}, and be a multiple of the number of ranks, {world_size}"
            raise SettingError("population_slices", f"{slices} must {rule}. Give such a number, or 1.")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self.check_ranks(self.trainer.world_size)

    def create_optimizer(self) -> Optimizer:
        kind = Adam if self.config.adapt_optimizer == "adam" else SGD
        return kind(self.coefficients.parameters(), lr=self.config.adapt_lr)

    def count_samples(self, batch: Batch) -> int:
        """Return this rank's part of the samples, where a sample is one individual on one prompt."""
        candidates = self.config.candidates
        individuals = self.config.population if candidates is None else candidates + 1
        return -(-individuals * len(batch) // self.trainer.world_size)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        config, optimizer = self.config, self.optimizers()
        assert not isinstance(optimizer, list)
        batch = same_on_all_ranks(batch)
        evolution = self._evolution(replace(self.evaluator, measure=config.measure), is_steered=True)
        optimizer.zero_grad()
        with torch.autocast(self.device.type, enabled=False):
            if config.candidates is None:
                scored, self._metrics = evolution.generation(batch), {}
                if self.search.cma.generation % config.adapt_every == 0:
                    self.coefficients.set_gradients(scored.losses, self.config)
            else:
                scored = evolution.round_of_candidates(batch, config.candidates, self.global_step)
                self._metrics = below("candidates", scored.candidate_metrics())
        optimizer.step()
        steered = {f"{name}_weight": weight for name, weight in evolution.weights.items()}
        steered |= {name: float(scored.losses[name].mean()) for name in evolution.weights}
        self._metrics |= below("train", scored.metrics(batch) | steered)
        self._metrics |= below("search", self.search.metrics())
        if self.search.statistics is None and config.statistics_from != "none" and not self._has_warned:
            self._has_warned = True
            warn(f"no prompt is as long as model.interval, {self.layout.design.interval:,}, so nothing is evicted.")

    def on_train_start(self) -> None:
        super().on_train_start()
        if has_new_scores(self.trainer):
            self._patience = Patience()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Prune the question with the prompt, as evo-memory does, unless ``cache_sizes`` asks for a curve."""
        if self.config.cache_sizes is None:
            self._evaluate(batch, "test")
        else:
            super().test_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        if self.config.cache_sizes is not None:
            super().on_test_epoch_end()
            return
        comparison = self._comparisons["test"].of_all_ranks()
        comparison.add_matched_baselines(self.evaluator, self._solution)
        full_scores = scores_of([comparison.outcomes(("", "full"))])[0]
        found = self._evolution(self.evaluator).evaluation_metrics(self._solution, comparison, full_scores)
        log_agreed(self, below("test", found | comparison.metrics()))

    def format_results(self, results: Mapping[str, float]) -> str:
        """Format the results without each layer's details, which are left to metrics.jsonl."""
        return super().format_results({name: value for name, value in results.items() if "/layer_" not in name})

    def exportable(self) -> Exportable:
        """Return the scorer to trace, and the bare weights, which are all that ``MemoryPolicy.load`` needs."""
        policy, layout, description = self.policy, self.layout, self._described()
        scorer, design = Scorer(layout, policy.parameters), layout.design
        features = torch.zeros(2, *(() if design.sharing == "shared" else layout.model_shape), 5, design.features)
        weights = {"parameters": scorer.vector}
        if policy.mean is not None and policy.var is not None:
            weights |= {"mean": policy.mean, "var": policy.var}
            description |= {"spectrum_mean": policy.mean.tolist(), "spectrum_var": policy.var.tolist()}
        free_axes = {"features": {features.dim() - 2: "tokens"}}
        return Exportable(scorer, {"features": features}, ("scores",), weights, description, free_axes)

    def training_state(self) -> dict[str, Any]:
        return {
            "settings": self._described() | {"evaluate": self.config.evaluate},
            "references": dict(self._known_references),
            "patience": asdict(self._patience),
            "weights_signature": self.language_model.identity.signature,
        }

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self._known_references, self._patience = dict(state["references"]), Patience(**state["patience"])
        if (name := state["settings"]["language_model"]) == self.language_model.name:  # and not another by choice
            remedy = "Give a folder with the revision that the run began with, or start over with --fresh."
            self.language_model.expect(ModelIdentity(name, state["weights_signature"]), remedy)

    def take_results(self, entry: Mapping[str, Any]) -> None:
        """Take over the full cache's scores that a run has computed."""
        self._known_references = dict(entry.get("memory", {}).get("references", {}))

    @property
    def _cache_options(self) -> CacheOptions:
        return CacheOptions(self.config.chunk_size)

    def _described(self) -> dict[str, Any]:
        """Return what a checkpoint and an export record about the policy."""
        return self.config.policy_settings(self.spec) | self.layout.design.plain()

    def _layout(self) -> Layout:
        design = Design.of(self.config.policy_settings(self.spec))
        if design.sharing == "shared":
            return Layout(design)
        return Layout(design, *cache_shape(self.language_model.config))

    def _first_mean(self) -> Tensor:
        layout, bounds = self._layout(), self.config.init_range
        if layout.size > _MAX_PARAMETERS:
            raise SettingError(
                "scorer" if layout.design.sharing == "shared" else "sharing",
                f"the policy would have {layout.size:,} parameters, and CMA-ES is limited to {_MAX_PARAMETERS:,}. "
                "Share the scorer, or make it smaller.",
            )
        return layout.initial() if bounds is None else torch.empty(layout.size).uniform_(bounds[0], bounds[1])

    def _evolution(self, evaluator: Evaluator, is_steered: bool = False) -> Evolution:
        weights = self.coefficients.weights(self.config) if is_steered else self.config.loss_weights
        return Evolution(self.search, self.layout, evaluator, self.config, weights, self._known_references)

    def _start_evaluation(self) -> None:
        super()._start_evaluation()
        self._solution = self._evolution(self.evaluator).solution()

    def _evaluate(self, batch: Batch, split: str) -> None:
        has_details = self.config.cache_details or self.config.cache_details_per_task
        evaluator = self.evaluator.gathering(*(DETAILS if has_details else ()))
        self._comparisons.setdefault(split, Comparison()).add(evaluator, self._solution, prompts_of(batch))

    def _end_evaluation(self) -> None:
        trainer, patience = self.trainer, self.config.patience
        evolution, extra = self._evolution(self.evaluator), ValidateLastStep.find(trainer)
        is_regular = trainer.state.fn == "fit" and not (trainer.sanity_checking or (extra and extra.is_validating))
        for split, comparison in self._comparisons.items():
            found = evolution.evaluation_metrics(self._solution, comparison.of_all_ranks())
            log_agreed(self, below(split, found))
            if split == "val" and is_regular and patience is not None:
                trainer.should_stop |= self._patience.add(found["loss"], list(by_task(comparison.prompts))) > patience
