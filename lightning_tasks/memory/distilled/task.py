"""The LightningModule that distils a memory from a frozen language model, and then tunes it by evolution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from lightning_tasks.components.state_dicts import load_strictly
from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike
from lightning_tasks.loggers.metrics_log import log_agreed, log_now
from lightning_tasks.memory.base import Batch, PruningTask, prompts_of, same_on_all_ranks
from lightning_tasks.memory.cache.attention import cache_shape
from lightning_tasks.memory.cache.policy import checked_size
from lightning_tasks.memory.cma import Search
from lightning_tasks.memory.curve import Curve
from lightning_tasks.memory.distilled import fitting
from lightning_tasks.memory.distilled.policy import REMEDY, DistilledPolicy, Tuning, tuning_of
from lightning_tasks.memory.distilled.saved import DESCRIBED, SIGNATURE, WORKLOAD, read_distilled
from lightning_tasks.memory.distilled.scorer import TokenScorer
from lightning_tasks.memory.language_model import DEMO, DTYPES, LanguageModel, ModelIdentity
from lightning_tasks.memory.metrics import below, search_metrics
from lightning_tasks.runtime.hooks import Exportable
from lightning_tasks.storage.checkpoint_format import Weights


class DistilledMemoryTask(PruningTask):
    """The first optimiser steps fit the scorer, and each later one is a generation of CMA-ES on a few settings.

    A batch is a list of prompts, and in training all ranks have it. No policy sees a question while it prunes.

    Args:
        language_model: demo, a folder, or a name on the Hugging Face hub.
        dtype: Of the language model alone. auto is bfloat16 on CUDA or under bf16-mixed, and otherwise float32.
        cache_size: The tokens that the average KV head keeps, or up to 1 a fraction of the text.
        interval: The most tokens between two updates of the cache.
        distill_steps: Batches whose contexts the model labels. With ``init_from`` there are none.
        ridge: The regression's penalty, as a fraction of each input's variance.
        tight_cache_size: Members compete under this size, as under a generous one they all answer rightly.
        population: Members in a generation.
        sigma: The first step size.
        measure: What ranks them: the task's metric, with ties broken by the right answer's likelihood, or that alone.
        init_from: Go on evolving the memory of this run, checkpoint or export.
        init_weights: auto or live, which are the same here.
        cache_sizes: Have ``test`` draw a curve over these, each a number of tokens or a fraction of the context.
    """

    fixed_settings = ("distill_steps", "sigma", "init_from", "init_weights")
    neutral_settings = ("cache_sizes",)
    staged_settings = ("cache_size", "tight_cache_size", "interval", "population", "measure")
    _workload, title = WORKLOAD, "distilled"
    headline_metrics = ("r2", "score", "cache_size")
    _drawn_baselines = ("snapkv", "keydiff", "expected_attention")

    def __init__(
        self,
        language_model: PathLike = DEMO,
        dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
        cache_size: float = 0.25,
        interval: int = 2048,
        distill_steps: int = 16,
        ridge: float = 0.01,
        tight_cache_size: float = 0.125,
        population: int = 8,
        sigma: float = 0.1,
        measure: Literal["metric", "likelihood"] = "metric",
        init_from: PathLike | None = None,
        init_weights: Weights = "auto",
        cache_sizes: Sequence[float] | str | None = None,
    ) -> None:
        super().__init__(cache_sizes)
        self.save_hyperparameters(logger=False)
        self.automatic_optimization = False
        self.hparams["language_model"] = str(language_model)  # a checkpoint holds no Path
        saved = self._read_start(init_from, init_weights, read_distilled)
        self.hparams["distill_steps"] = distill_steps if saved is None else 0
        self.settings_changed()
        self.language_model = LanguageModel(str(language_model))
        config = self.language_model.config
        self.scorer = TokenScorer(*cache_shape(config), config.get_text_config().hidden_size)
        self.search = Search(torch.zeros(len(Tuning())) if saved is None else saved.mean, sigma)
        self._moments: list[Tensor] = []  # each layer's, until the distillation is over
        if saved is not None:
            load_strictly(self.scorer, saved.scorer, saved.path, str(language_model), REMEDY)
            self.language_model.expect(saved.made_for, REMEDY)

    def settings_changed(self) -> None:
        self.settings = settings = dict(self.hparams)
        checks.choice("dtype", settings["dtype"], DTYPES)
        checks.choice("measure", settings["measure"], ("metric", "likelihood"))
        for key, least in {"interval": 1, "distill_steps": 0, "population": 2}.items():
            settings[key] = checks.count(key, settings[key], at_least=least)
        checks.count("population", settings["population"], at_most=1000)  # all members' caches are held at once
        for key in ("cache_size", "tight_cache_size"):
            settings[key] = checked_size(key, settings[key])
        for key in ("ridge", "sigma"):
            checks.number(key, settings[key], above=0)

    @property
    def policy(self) -> DistilledPolicy:
        """The solution, for ``evicting``. Further training leaves it as it is."""
        scorer = {name: part.clone() for name, part in self.scorer.state_dict().items()}
        settings = self.settings
        tuning, made_for = tuning_of(self.search.cma.mean), self.language_model.identity
        return DistilledPolicy(scorer, settings["cache_size"], settings["interval"], tuning, made_for)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """From the attention's (N, layers, tokens, width) inputs to (N, layers, KV heads, tokens) scores."""
        return self.scorer(hidden_states)

    def describe(self) -> str:
        size, count = self.settings["cache_size"], self.scorer.weight.numel() + self.scorer.bias.numel()
        kept = f"{size:.1%} of the" if size <= 1 else f"{size:,}"
        return f"a linear scorer of {count:,} parameters, keeping {kept} tokens in {self.language_model.describe()}"

    def create_optimizer(self) -> Optimizer:
        """It gets no gradients, and only counts the steps."""
        return SGD(self.scorer.parameters(), lr=0)

    def count_samples(self, batch: Batch) -> int:
        """A sample is one prompt. All ranks have the same batch, so this is a shard of it."""
        return -(-len(batch) // self.trainer.world_size)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        settings, optimizer, step = self.settings, self.optimizers(), self.global_step
        assert not isinstance(optimizer, list)
        prompts, reader = same_on_all_ranks(batch), replace(self.reader, measure=settings["measure"])
        with torch.autocast(self.device.type, enabled=False):
            if step < settings["distill_steps"]:
                found = fitting.distil(self.scorer, self._moments, reader, prompts, settings["ridge"], step)
                self._metrics = below("train", found)
            else:
                policy = self.policy.resized(settings["tight_cache_size"])
                found = fitting.generation(self.search, policy, reader, prompts, settings["population"])
                self._metrics = below("train", found) | below("search", search_metrics(self.search))
                self.trainer.callback_metrics.pop("train/r2", None)  # or the progress line would go on showing it
        if step + 1 >= settings["distill_steps"]:
            self._moments = []
        optimizer.step()

    def after_optimizer_step(self) -> None:
        log_now(self.trainer, self._metrics)

    def exportable(self) -> Exportable:
        """The traced network is the scorer alone. The bare weights are all that ``MemoryPolicy.load`` needs."""
        layers, _, width = self.scorer.weight.shape
        weights = self.scorer.state_dict() | {"tuning": self.search.cma.mean}
        inputs, free_axes = {"hidden_states": torch.zeros(2, layers, 5, width)}, {"hidden_states": {2: "tokens"}}
        return Exportable(self.scorer, inputs, ("scores",), weights, self._described(), free_axes)

    def training_state(self) -> dict[str, Any]:
        return {"settings": self._described(), "moments": list(self._moments)}

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self._moments = [moments.cpu() for moments in state["moments"]]
        self.take_results({WORKLOAD: state})

    def take_results(self, entry: Mapping[str, Any]) -> None:
        saved = entry[WORKLOAD]["settings"]
        self.language_model.expect(ModelIdentity(saved["language_model"], saved[SIGNATURE]), REMEDY)

    def unused_settings(self, stage: str) -> dict[str, str]:
        is_distilled = self.initial_weights is not None
        return dict.fromkeys(("distill_steps", "ridge") if is_distilled else (), "model.init_from is distilled already")

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        if state_dict.get("scorer.weight", self.scorer.weight).shape != self.scorer.weight.shape:
            raise SettingError("language_model", f"the saved memory does not fit {self.language_model.name}. {REMEDY}")
        return super().load_state_dict(state_dict, strict, assign)

    def _described(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in DESCRIBED} | {SIGNATURE: self.language_model.identity.signature}

    def _start_evaluation(self) -> None:
        self._curves: dict[str, Curve] = {}

    def _evaluate(self, batch: Batch, split: str) -> None:
        if split not in self._curves:
            sizes = {"": self.settings["cache_size"], "tight/": self.settings["tight_cache_size"]}
            self._curves[split] = Curve(sizes, self.policy.resized, has_baselines=False)
        self._curves[split].add(self.reader, prompts_of(batch))

    def _end_evaluation(self) -> None:
        for split, curve in self._curves.items():
            found = curve.of_all_ranks().metrics()
            log_agreed(self, below(split, {"loss": 1 - (found["score"] + found["tight/score"]) / 2} | found))
