"""The LightningModule that evolves a memory for a frozen language model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from lightning_tasks.core.errors import SettingError
from lightning_tasks.core.files import PathLike
from lightning_tasks.loggers.metrics_log import log_agreed, log_now
from lightning_tasks.memory import recipe
from lightning_tasks.memory.base import Batch, PruningTask, examples, prompts_of, same_on_all_ranks
from lightning_tasks.memory.cache.attention import cache_shape
from lightning_tasks.memory.cache.layer_cache import CacheOptions
from lightning_tasks.memory.cma import Search
from lightning_tasks.memory.comparison import baseline_metrics, format_comparison
from lightning_tasks.memory.design import ARCHITECTURE, OPERATION, Design
from lightning_tasks.memory.evaluation import Evaluation, Patience
from lightning_tasks.memory.evaluator import Evaluator, check_population
from lightning_tasks.memory.evolved import metrics
from lightning_tasks.memory.evolved.generation import Evolution
from lightning_tasks.memory.evolved.losses import Coefficients
from lightning_tasks.memory.evolved.network import Layout, Scorer
from lightning_tasks.memory.evolved.policy import MemoryPolicy, exportable_memory, solution_of
from lightning_tasks.memory.language_model import DEMO, LanguageModel, ModelIdentity
from lightning_tasks.memory.metrics import below, scores_of, search_metrics
from lightning_tasks.memory.original import DESCRIBED, read_memory
from lightning_tasks.runtime.hooks import Exportable
from lightning_tasks.runtime.last_step import ValidateLastStep
from lightning_tasks.runtime.safe_checkpoint import has_new_scores
from lightning_tasks.storage.checkpoint_format import Weights


class MemoryTask(PruningTask):
    """Each optimiser step is a generation of CMA-ES. A batch is a list of prompts, and in training all ranks have it.

    Args:
        language_model: demo, a folder, or a name on the Hugging Face hub. Default: that of ``init_from``, else demo.
        dtype: Of the language model alone. auto is bfloat16 on CUDA or under bf16-mixed, and otherwise float32.
        rope_theta: Replaces the base of its rotary embedding.
        max_positions: Replaces the number of positions that it says it has.
        interval: Tokens between two updates of the cache. Default: that of ``init_from``, else 512, or 32 for demo.
        cache_size: The most tokens that a KV head keeps at an update. Without ``selection``, default: the file's.
        selection: threshold, top_k, learned_threshold or probabilistic. Default: that of ``init_from``, else the first.
        threshold_shift: Is added to the threshold. A higher one evicts more. Default: the file's, else 0.
        temperature: Of probabilistic selection. Default: the file's, else 1.
        window: Queries in a frame of the spectrogram.
        hop: Queries from one frame to the next.
        ema: The spectrogram's decay for each query.
        learned_ema: Evolve that too.
        recency_features: Sines and cosines of a token's age.
        recency_from: The newest token's age.
        scorer: bam, an attention block and then the MLP, or mlp alone.
        bam_width: Of its queries, keys and values.
        bam_heads: They share that width.
        bam_bias: In its two linear maps.
        bam_mask: Whom a token sees besides itself: newer ones (backward), older ones (forward), or all (none).
        bam_multiplies: The block also scales the features, and does not only add to them.
        mlp_depth: Linear maps. Default: 1 after bam, and 2 alone.
        mlp_width: Default: the number of features.
        mlp_bias: In each map.
        mlp_activation: relu, gelu, silu, tanh or sigmoid.
        mlp_residual_first: Add the input to the first map's output.
        mlp_residual: The same for the middle ones.
        sharing: One network (shared), one for each layer (per_layer), or one for each of its KV heads (per_head).
        shared_parts: Those of features, scorer and selection that are shared all the same.
        population: Members in a generation, over all ranks.
        population_slices: Score them in so many slices, over all ranks. It does not change the results.
        sigma: The first step size.
        elite_ratio: The fraction of the members that moves the mean.
        cma_rates: Any of c_m, c_1, c_mu, c_sigma, d_sigma and c_c, in place of the usual values.
        decompose_every: The most generations between decompositions of the covariance. Default: the usual lazy rule.
        clip: The lowest and highest value of a member's parameters.
        init_range: Start the mean uniformly within this range, not at zero.
        measure: What training scores: the task's metric, or the likelihood of the right answer, which is smoother.
        normalize: Divide each task's score by the full cache's on the same prompts.
        evaluate: The solution is the search's mean, or its best member.
        statistics_from: Who adds to the features' statistics after the full cache: solution, population, both, or none.
        statistics_freeze_after: From this generation on they stay as they are. With null they never do.
        statistics_every: Generations between two additions by the solution.
        statistics_merge: Of a population, merge all members' (mean) or the best one's.
        sparsity_weight: Fitness lost for each token that passes.
        sparsity_per_head: Count those of the average head, and not of the most generous one.
        sparsity_target: Steer the weight so that so many pass.
        l2_weight: Fitness lost for the mean square of the scorer's parameters.
        l2_target: Steer the weight towards this mean square.
        adapt_every: Generations between two steps of a steered weight.
        adapt_optimizer: adam or sgd, for those steps.
        adapt_lr: Their learning rate.
        adapt_logarithm: Step the weight's logarithm, and not the weight.
        candidates: In place of a generation, let the solution compete with so many drawn members, and keep the winner.
        candidate_temperature: Multiplies the step size for them.
        patience: Stop when more than so many validations in a row bring no lower val/loss.
        cache_details: Log each layer's cache, features and scores in an evaluation.
        cache_details_per_task: The same for each task.
        chunk_size: Tokens in a forward pass. It changes the memory that is needed, and not the results.
        batch_tokens: Members and prompts are batched until their tokens add up to so many.
        init_from: Go on with the whole search of this run or checkpoint, ours or evo-memory's. What it tells of the
            features and the scorer wins over the arguments above.
        init_weights: auto or live, which are the same here.
        inherited: The defaults that ``init_from`` brings. It fills this in.
        cache_sizes: Have ``test`` draw a curve over these, each a number of tokens or a fraction of the context.
    """

    fixed_settings = (*ARCHITECTURE, "sigma", "init_range", "adapt_optimizer", "init_from", "init_weights", "inherited")
    neutral_settings = (
        *("population_slices", "chunk_size", "batch_tokens"),
        *("cache_details", "cache_details_per_task", "cache_sizes"),
    )
    staged_settings = (
        *OPERATION,
        *("population", "population_slices", "measure", "evaluate", "candidates", "candidate_temperature"),
        *("sparsity_weight", "sparsity_target", "l2_weight", "l2_target", "statistics_freeze_after"),
    )
    _workload, title = "memory", "evolved"

    def __init__(
        self,
        language_model: PathLike | None = None,
        dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto",
        rope_theta: float | None = None,
        max_positions: int | None = None,
        interval: int | None = None,
        cache_size: int | None = None,
        selection: Literal["threshold", "top_k", "learned_threshold", "probabilistic"] | None = None,
        threshold_shift: float | None = None,
        temperature: float | None = None,
        window: int = 32,
        hop: int = 16,
        ema: float = 0.99,
        learned_ema: bool = False,
        recency_features: int = 8,
        recency_from: int = 0,
        scorer: Literal["bam", "mlp"] = "bam",
        bam_width: int = 32,
        bam_heads: int = 1,
        bam_bias: bool = True,
        bam_mask: Literal["backward", "forward", "none"] = "backward",
        bam_multiplies: bool = True,
        mlp_depth: int | None = None,
        mlp_width: int | None = None,
        mlp_bias: bool = True,
        mlp_activation: str = "relu",
        mlp_residual_first: bool = True,
        mlp_residual: bool = True,
        sharing: Literal["shared", "per_layer", "per_head"] = "shared",
        shared_parts: Sequence[str] = (),
        population: int = 16,
        population_slices: int = 1,
        sigma: float = 0.065,
        elite_ratio: float = 0.5,
        cma_rates: dict[str, float] | None = None,
        decompose_every: int | None = None,
        clip: Sequence[float] | None = None,
        init_range: Sequence[float] | None = None,
        measure: Literal["metric", "likelihood"] = "metric",
        normalize: bool = True,
        evaluate: Literal["mean", "best"] = "mean",
        statistics_from: Literal["solution", "population", "both", "none"] = "solution",
        statistics_freeze_after: int | None = 1,
        statistics_every: int = 10,
        statistics_merge: Literal["mean", "best"] = "mean",
        sparsity_weight: float = 0.0,
        sparsity_per_head: bool = False,
        sparsity_target: float | None = None,
        l2_weight: float = 0.0,
        l2_target: float | None = None,
        adapt_every: int = 1,
        adapt_optimizer: Literal["adam", "sgd"] = "adam",
        adapt_lr: float = 0.05,
        adapt_logarithm: bool = True,
        candidates: int | None = None,
        candidate_temperature: float = 1.0,
        patience: int | None = None,
        cache_details: bool = False,
        cache_details_per_task: bool = False,
        chunk_size: int = 128,
        batch_tokens: int = 32_768,
        init_from: PathLike | None = None,
        init_weights: Weights = "auto",
        inherited: dict[str, Any] | None = None,
        cache_sizes: Sequence[float] | str | None = None,
    ) -> None:
        super().__init__(cache_sizes)
        self.save_hyperparameters(logger=False)
        self.automatic_optimization = False
        given, saved = self.hparams, self._read_start(init_from, init_weights, read_memory)
        if saved is not None:
            given["inherited"] = {key: saved.settings[key] for key in recipe.INHERITED if key in saved.settings}
            given.update(saved.architecture(recipe.resolved(given)))
        given["language_model"] = None if language_model is None else str(language_model)  # a checkpoint holds no Path
        self.settings = recipe.resolved(given)
        self.language_model = LanguageModel(*(self.settings[key] for key in recipe.INHERITED[:3]))
        self.search = Search(recipe.first_mean(self._layout(), self.settings), sigma)
        if saved is not None:
            self.search.take(saved.state)
        self.settings_changed()
        self.coefficients = Coefficients()
        self._known_references: dict[str, float] = {}
        self._patience = Patience()
        self._evaluations: dict[str, Evaluation] = {}

    def settings_changed(self) -> None:
        self.settings = recipe.resolved(self.hparams)
        self.layout, self._recipe = self._layout(), recipe.Recipe.of(self.settings)
        if self.layout.size != len(self.search.cma.mean):
            raise SettingError(
                "selection",
                f"the settings make {self.layout.size:,} parameters, and the search has {len(self.search.cma.mean):,}. "
                "Keep to learned_threshold or away from it, and unless the scorer is shared, to one kind of model.",
            )

    @property
    def policy(self) -> MemoryPolicy:
        """The solution, for ``evicting``."""
        return solution_of(self.search, self.layout.design, self.settings["evaluate"])

    @property
    def evaluator(self) -> Evaluator:
        """It scores greedy answers by the task's metric."""
        options = CacheOptions(self.settings["chunk_size"])
        return Evaluator(self.language_model, self.device, self._language_dtype, self.settings["batch_tokens"], options)

    def forward(self, features: Tensor) -> Tensor:
        """The solution's scores for (N, tokens, 25) features; unshared, for (N, layers, KV heads, tokens, 25)."""
        return Scorer(self.layout, self.policy.parameters).to(features.device)(features)

    def describe(self) -> str:
        design = self.layout.design
        limit = "" if design.cache_size is None else f" to {design.cache_size:,}"
        return (
            f"{design.scorer.upper()} of {self.layout.size:,} parameters, pruning by {design.selection}{limit} every "
            f"{design.interval:,} tokens in {self.language_model.describe()}"
        )

    def check_data(self, datamodule: Any, stage: str) -> None:
        super().check_data(datamodule, stage)
        is_unnamed = self.hparams["language_model"] is None and not self.hparams["inherited"]
        if is_unnamed and any(prompt.task != DEMO for prompt in examples(datamodule, stage)):
            raise SettingError(
                "language_model", "the demonstration model knows 113 words, and so only its own task. Name a real one."
            )
        is_given = stage == "fit" and any(prompt.reference is not None for prompt in examples(datamodule, stage))
        if is_given and self.settings["measure"] != "metric":
            raise SettingError("measure", "data.reference_path holds the metric's scores. Drop one of the two.")

    def unused_settings(self, stage: str) -> dict[str, str]:
        settings, unused = self.settings, dict[str, str]()
        if settings["scorer"] != "bam":
            unused |= {key: "model.scorer is not bam" for key in settings if key.startswith("bam_")}
        if settings["selection"] != "probabilistic":
            unused["temperature"] = "model.selection is not probabilistic"
        if stage == "fit" and settings["candidates"] is None:
            unused["candidate_temperature"] = "there are no model.candidates"
        return unused

    def check_ranks(self, world_size: int) -> None:
        check_population(self.settings["population"], self.settings["population_slices"], world_size)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self.check_ranks(self.trainer.world_size)

    def create_optimizer(self) -> Optimizer:
        kind = Adam if self.settings["adapt_optimizer"] == "adam" else SGD
        return kind(self.coefficients.parameters(), lr=self.settings["adapt_lr"])

    def count_samples(self, batch: Batch) -> int:
        """A sample is one member on one prompt. All ranks have the same batch, so this is a shard of them."""
        candidates = self.settings["candidates"]
        members = self.settings["population"] if candidates is None else candidates + 1
        return -(-members * len(batch) // self.trainer.world_size)

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        settings, optimizer = self.settings, self.optimizers()
        assert not isinstance(optimizer, list)
        batch = same_on_all_ranks(batch)
        evolution = self._evolution(replace(self.evaluator, measure=settings["measure"]), is_steered=True)
        optimizer.zero_grad()
        with torch.autocast(self.device.type, enabled=False):
            if settings["candidates"] is None:
                scored, self._metrics = evolution.generation(batch), {}
                if self.search.cma.generation % settings["adapt_every"] == 0:
                    self.coefficients.set_gradients(scored.losses, self._recipe)
            else:
                scored = evolution.round_of_candidates(batch, settings["candidates"], self.global_step)
                self._metrics = below("candidates", metrics.candidate_metrics(scored))
        optimizer.step()
        steered = {f"{name}_weight": weight for name, weight in evolution.weights.items()}
        steered |= {name: float(scored.losses[name].mean()) for name in evolution.weights}
        self._metrics |= below("train", metrics.population_metrics(scored, batch) | steered)
        self._metrics |= below("search", search_metrics(self.search))
        if self.search.statistics is None and settings["statistics_from"] != "none":
            self._warn_once(f"no prompt is as long as model.interval, {settings['interval']:,}, so nothing is evicted.")

    def after_optimizer_step(self) -> None:
        log_now(self.trainer, self._metrics)

    def on_train_start(self) -> None:
        super().on_train_start()
        if has_new_scores(self.trainer):
            self._patience = Patience()

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """As in the original, the question is part of the prompt that is pruned. On a curve it is not."""
        if self._cache_sizes is None:
            return self._evaluate(batch, "test")
        return super().test_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        if self._cache_sizes is not None:
            return super().on_test_epoch_end()
        test = self._evaluations["test"].of_all_ranks()
        theirs, full = baseline_metrics(self.evaluator, self._solution, test.outcomes, test.prompts)
        own = test.metrics(self._evolution(self.evaluator), self._solution, scores_of([full])[0])
        return log_agreed(self, below("test", own | {"seconds": test.seconds} | theirs))

    def format_results(self, results: Mapping[str, float]) -> str:
        """The details of each layer are left to metrics.jsonl."""
        if "test/full/seconds" in results:
            return format_comparison(results)
        return super().format_results({name: value for name, value in results.items() if "/layer_" not in name})

    def exportable(self) -> Exportable:
        return exportable_memory(self.layout, self.policy, {key: self._described()[key] for key in DESCRIBED})

    def training_state(self) -> dict[str, Any]:
        references, patience = dict(self._known_references), vars(self._patience).copy()
        state = {"settings": self._described(), "references": references, "patience": patience}
        return state | {"weights_signature": self.language_model.identity.signature}

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self._known_references, self._patience = dict(state["references"]), Patience(**state["patience"])
        if (name := state["settings"]["language_model"]) == self.language_model.name:  # and not another by choice
            remedy = "Give a folder with the revision that the run began with, or start over with --fresh."
            self.language_model.expect(ModelIdentity(name, state["weights_signature"]), remedy)

    def take_results(self, entry: Mapping[str, Any]) -> None:
        """The full cache's scores that a run has computed."""
        self._known_references = dict(entry.get("memory", {}).get("references", {}))

    def _described(self) -> dict[str, Any]:
        return {key: self.settings[key] for key in (*DESCRIBED, "evaluate")} | {
            "shared_parts": list(self.layout.design.shared_parts)
        }

    def _layout(self) -> Layout:
        design = Design.of(self.settings)
        return (
            Layout(design) if design.sharing == "shared" else Layout(design, *cache_shape(self.language_model.config))
        )

    def _evolution(self, evaluator: Evaluator, is_steered: bool = False) -> Evolution:
        weights = self.coefficients.weights(self._recipe) if is_steered else self._recipe.weights
        return Evolution(self.search, self.layout, evaluator, self._recipe, weights, self._known_references)

    def _start_evaluation(self) -> None:
        self._evaluations, self._solution = {}, self._evolution(self.evaluator).solution()

    def _evaluate(self, batch: Batch, split: str) -> None:
        has_details = self.settings["cache_details"] or self.settings["cache_details_per_task"]
        evaluator = self.evaluator.gathering(*(metrics.DETAILS if has_details else ()))
        self._evaluations.setdefault(split, Evaluation()).add(evaluator, self._solution, prompts_of(batch))

    def _end_evaluation(self) -> None:
        evolution, extra = self._evolution(self.evaluator), ValidateLastStep.find(self.trainer)
        for split, evaluation in self._evaluations.items():
            found = evaluation.of_all_ranks().metrics(evolution, self._solution)
            log_agreed(self, below(split, found))
            is_regular = self.trainer.state.fn == "fit" and not (
                self.trainer.sanity_checking or (extra and extra.is_validating)
            )
            if split == "val" and is_regular and self.settings["patience"] is not None:
                self.trainer.should_stop |= (
                    self._patience.add(found["loss"], evaluation.tasks) > self.settings["patience"]
                )
