"""The LightningModule that connects KataGo's network, losses and optimiser."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from lightning_tasks.callbacks.adaptive_weight_decay import half_squared_norm
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.components.compiling import compiled_if
from lightning_tasks.components.means import publish_training_line
from lightning_tasks.components.task import Scores, Task
from lightning_tasks.core import checks
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.core.files import PathLike
from lightning_tasks.datamodules.go import rows
from lightning_tasks.datamodules.go.arrays import GLOBALS, METADATA
from lightning_tasks.datamodules.go.module import GoDataModule
from lightning_tasks.go import gradients
from lightning_tasks.go import recipe as recipes
from lightning_tasks.go.kinds import config_for_kind
from lightning_tasks.go.layers.heads import HeadOutputs
from lightning_tasks.go.losses import EVALUATION_SEKI_SCALE, GoLoss, LossOptions, SekiScale
from lightning_tasks.go.network import PREDICTED, GoNetwork, exportable_network
from lightning_tasks.go.original import read_saved_network
from lightning_tasks.go.recipe import OptimizerOptions, RecipeName, follows_v117
from lightning_tasks.go.regularisers import Regularisers
from lightning_tasks.go.training_metrics import DivergenceWatch, TrainingMetrics
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.hooks import Exportable, parameter_count
from lightning_tasks.storage.checkpoint_format import Weights
from lightning_tasks.storage.engine_files import is_engine_file

Batch = Mapping[str, Any]
_EXAMPLE_POSITIONS = 5
_ONE_THREAD_CHANNELS = 16


class GoTask(Task):
    """KataGo's Go networks and losses, with its recipe of December 2024 or that of v1.17.

    The lr is KataGo's at scale 1. Warm-up, adaptive weight decay, renorm limits, lookahead and averaging are callbacks.

    Args:
        kind: A model name such as b6c96 or b18c384nbt-fson-mish-rvgl-bnh.
        architecture: Keys of KataGo's model config that replace the kind's; without a kind, the whole config.
        init_from: Start from this checkpoint, ours or KataGo's, or from an engine file such as net.bin.gz. Its
            architecture replaces the two settings above.
        init_weights: Which of its weights: live, averaged, or auto for those that its run validated.
        init_counters: Also take over its sample count, which places the schedule, and its seki average.
        soft_policy_weight_scale: The factor of the two soft policy losses.
        disable_optimistic_policy: Train the two optimistic policies on all rows alike.
        meta_kata_only_soft_policy: Train the soft policies only on rows whose metadata says KataGo self-play.
        value_loss_scale: The factor of the game result's loss.
        td_value_loss_scales: The factors of the long, mid and short TD value losses.
        seki_loss_scale: The factor of the seki loss.
        variance_time_loss_scale: The factor of the variance time loss.
        scoring_loss_scale: The factor of the scoring loss; KataGo v1.17 has 0.25.
        q_score_weighting: Weigh each move's score q-value by visits, as KataGo v1.17 does, or by sqrt_visits.
        main_loss_scale: The factor of the main heads. Default: 1; with intermediate heads 0.5, or 0.2 for -bnh.
        intermediate_loss_scale: The factor of the intermediate heads. Default: 0.5, or 0.8 for -bnh.
        gnorm_clip_scale: A factor on the cap of the gradient norm.
        gradient_stats: Log the size of every weight tensor and of its gradient.
        train_metrics_decay: What the logged training losses keep of their past at each batch.
        optimizer: sgd, adamw, or muon or normuon for the blocks' weights with AdamW for the rest, each with KataGo's
            settings.
        adaptive_lr_factor: Multiplies the lr of adamw and muon. Unlike staged_lr.scale it leaves weight decay alone.
        muon_adam_lr_factor: With muon, a further factor for the weights that AdamW takes.
        compile: Run training's forward pass and loss through torch.compile. The first step then takes a while.
        recipe: Whose SGD, and whose layout for checkpoints in KataGo's form. Default: dec2024, but v1.17 for a network
            with transformer blocks or an RMS norm.
        head_lr_factor: On the lr of the heads.
        noreg_lr_factor: On the lr of biases, betas and the other parameters that have almost no weight decay.
        input_wd_factor: On the weight decay of the layers that read the inputs. Not with the SGD of dec2024.
        normal_wd_factor: On that of the blocks' weights, but for attention.
        normal_attn_wd_factor: On that of attention.
        ns_steps: Muon's Newton-Schulz iterations.
        attn_logit_penalty_cap: Penalise attention heads whose logits could exceed this.
        attn_logit_penalty_coeff: The factor of that penalty.
        attn_logit_penalty_batch_frac: The fraction of a batch that it looks at.
        tf32_matmul: While training, let matrix products in float32 use TF32.
        detach_score_stdev: Keep the score's deviation from following the score belief. Default: if the network
            began as an engine file, which has no score belief, so that the untrained one would drag the deviation.
        distillation_scale: On rows from game records, the factor of a loss that keeps the value, score, ownership and
            passing of init_from.
    """

    fixed_settings = ("kind", "architecture", "init_from", "init_weights", "init_counters", "optimizer", "recipe")
    neutral_settings = ("gradient_stats", "train_metrics_decay", "compile")
    staged_settings = ("gnorm_clip_scale",)
    headline_metrics = ("p0loss", "vloss", "pacc1")
    _workload = "go"

    def __init__(
        self,
        kind: str | None = "b2c16",
        architecture: dict[str, Any] | None = None,
        init_from: PathLike | None = None,
        init_weights: Weights = "auto",
        init_counters: bool = False,
        soft_policy_weight_scale: float = 8.0,
        disable_optimistic_policy: bool = False,
        meta_kata_only_soft_policy: bool = False,
        value_loss_scale: float = 0.6,
        td_value_loss_scales: Sequence[float] = (0.6, 0.6, 0.6),
        seki_loss_scale: float = 1.0,
        variance_time_loss_scale: float = 1.0,
        scoring_loss_scale: float = 0.5,
        q_score_weighting: str = "visits",
        main_loss_scale: float | None = None,
        intermediate_loss_scale: float | None = None,
        gnorm_clip_scale: float = 1.0,
        gradient_stats: bool = False,
        train_metrics_decay: float = 0.999,
        optimizer: Literal["sgd", "adamw", "muon", "normuon"] = "sgd",
        adaptive_lr_factor: float = 1.0,
        muon_adam_lr_factor: float = 1.0,
        compile: bool = False,
        recipe: RecipeName | None = None,
        head_lr_factor: float = 0.5,
        noreg_lr_factor: float = 1.0,
        input_wd_factor: float = 1.0,
        normal_wd_factor: float = 1.0,
        normal_attn_wd_factor: float = 1.0,
        ns_steps: int = 5,
        attn_logit_penalty_cap: float | None = None,
        attn_logit_penalty_coeff: float = 0.001,
        attn_logit_penalty_batch_frac: float = 1.0,
        tf32_matmul: bool = False,
        detach_score_stdev: bool | None = None,
        distillation_scale: float = 0.0,
    ) -> None:
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.gnorm_clip_scale = gnorm_clip_scale
        self.settings_changed()
        self.gradient_stats = gradient_stats
        self._optimizer = checks.choice("optimizer", optimizer, recipes.OPTIMIZERS)
        self._lr_factors = [
            checks.number(key, self.hparams[key], above=0) for key in ("adaptive_lr_factor", "muon_adam_lr_factor")
        ]
        checks.flag("compile", compile)
        decay = checks.number("train_metrics_decay", train_metrics_decay, at_least=0, at_most=1)
        self._optimizer_options = OptimizerOptions(
            **{own.name: self.hparams[own.name] for own in fields(OptimizerOptions)}
        )

        if distillation_scale and not (init_from or kind or architecture):
            raise SettingError("init_from", "give the network to fine-tune, such as a .bin.gz file.")
        saved = self._read_start(init_from, init_weights, read_saved_network)
        self.network = _named_network(kind, architecture) if saved is None else saved.fresh_network()
        self._began_as_engine_file = saved is not None and is_engine_file(saved.path)
        is_v117 = follows_v117(self.network.arch, recipe)
        recipes.optimizer_groups(self.network, 1, optimizer, self._optimizer_options)  # refuses what does not fit
        baseline = float(half_squared_norm(recipes.parameter_groups(self.network)["normal"].values()))
        inputs = recipes.v117_parameter_groups(self.network)["input"].values()
        input_fraction = float(half_squared_norm(inputs)) / baseline
        self.initial_samples, self.seki = 0, SekiScale()
        if saved is not None:
            saved.load_into(self.network)
            baseline = saved.norm_baseline or baseline
            if init_counters:
                self.initial_samples, self.seki = saved.samples, SekiScale(*saved.seki_average)
        self.weight_norm_baselines = {"normal": baseline}
        if optimizer != "sgd" or is_v117:  # these steer the layers that read the inputs apart
            self.weight_norm_baselines = {"normal": (1 - input_fraction) * baseline, "input": input_fraction * baseline}
        if saved is not None and is_v117:
            self.weight_norm_baselines |= saved.v117_baselines
        self.hparams.update(kind=kind if saved is None else None, architecture=self.network.config)

        self.loss = GoLoss(self.network.arch, self._loss_options())
        self._board_area: Tensor | None = None  # of the largest board in the first batch that was trained on
        self._regularisers = Regularisers(self.hparams, self.network, is_trained=saved is not None)
        names = [*self.loss.names, *self._regularisers.factors]
        self.train_metrics = TrainingMetrics(self.network, names, decay, gradient_stats)
        self.divergence = DivergenceWatch()
        self._lr_and_weight_decay = (0.0, 0.0)
        self._matmul_precision: str | None = None  # to go back to
        self.last_validation: dict[str, float] = {}

    def _loss_options(self) -> LossOptions:
        given = self.hparams["detach_score_stdev"]
        values: dict[str, Any] = {field.name: self.hparams[field.name] for field in fields(LossOptions)}
        values["detach_score_stdev"] = self._began_as_engine_file if given is None else given
        return LossOptions(**values)

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused: dict[str, str] = {}
        if self.initial_weights is not None:
            unused |= dict.fromkeys(("kind", "architecture"), "the architecture is that of model.init_from")
        if stage == "fit" and self._optimizer == "sgd":
            unused["adaptive_lr_factor"] = "model.optimizer is sgd"
        if stage == "fit" and "muon" not in self._optimizer:
            unused |= dict.fromkeys(("muon_adam_lr_factor", "ns_steps"), f"model.optimizer is {self._optimizer}")
        if stage == "fit" and self.hparams["attn_logit_penalty_cap"] is None:
            penalty = ("attn_logit_penalty_coeff", "attn_logit_penalty_batch_frac")
            unused |= dict.fromkeys(penalty, "there is no model.attn_logit_penalty_cap")
        return unused

    def settings_changed(self) -> None:
        self.gnorm_clip_scale = checks.number("gnorm_clip_scale", self.gnorm_clip_scale, above=0)

    def forward(self, planes: Tensor, global_inputs: Tensor, metadata: Tensor | None = None) -> list[HeadOutputs]:
        """The outputs of the main heads, then those of the intermediate heads if the network has them."""
        return self.network(planes, global_inputs, metadata)

    @property
    def useful_threads(self) -> int | None:  # type: ignore[override]
        """On a CPU, the smallest networks' operations are too short to be shared out."""
        return 1 if self.network.arch.trunk_num_channels <= _ONE_THREAD_CHANNELS else None

    def describe(self) -> str:
        arch = self.network.arch
        shape = f"{len(arch.block_kind)} blocks of {arch.trunk_num_channels} channels, {arch.norm_kind}"
        return f"{self.hparams['kind'] or shape}, {parameter_count(self):,} parameters"

    def check_data(self, datamodule: Any, stage: str) -> None:
        """Refuse rows that lack what this network or loss reads."""
        is_sample = isinstance(datamodule, GoDataModule) and datamodule.path is None
        if is_sample and stage == "fit" and self.hparams["distillation_scale"]:
            raise InputError("data.path: give the SGF games to fine-tune on, as a file, a folder or a zip.")
        needs_metadata = self.network.metadata_encoder is not None or self.loss.options.meta_kata_only_soft_policy
        if (
            needs_metadata
            and isinstance(datamodule, GoDataModule)
            and (path := datamodule.file_without(METADATA, stage))
        ):
            raise InputError(
                f"{path}: lacks {METADATA}, which a -meta model.kind and model.meta_kata_only_soft_policy "
                "need. Give rows that have it as data.path, or do without them."
            )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if (precision := self.trainer.precision) in ("16-true", "bf16-true"):
            raise InputError(f"trainer.precision: {precision} loses the targets' digits. Use {precision[:-4]}mixed.")
        if stage == "fit" and self.trainer.gradient_clip_val:
            raise InputError("trainer.gradient_clip_val: GoTask clips by itself. Use model.gnorm_clip_scale instead.")

    def create_optimizer(self) -> Optimizer:
        batch_size = internals.configured_batch_size(self.trainer)
        if batch_size is None:
            raise InputError("GoTask's weight decay follows the batch size. Give its loader a batch_size attribute.")
        self._global_batch_size = batch_size * self._batches_per_step
        lr_factor, adam_factor = self._lr_factors
        return recipes.create_optimizer(
            self.network, self._optimizer, self._global_batch_size, lr_factor, adam_factor, self._optimizer_options
        )

    def on_train_start(self) -> None:
        # Otherwise no setting of this task has a say in the learning rates, and a scheduler may have moved them.
        if self._optimizer != "sgd" or self._optimizer_options != OptimizerOptions():
            super().on_train_start()
        self._regularisers.start(self.device)
        self._matmul_precision = torch.get_float32_matmul_precision() if self.hparams["tf32_matmul"] else None
        if self._matmul_precision is not None:
            torch.set_float32_matmul_precision("high")

    def on_train_end(self) -> None:
        if self._matmul_precision is not None:
            torch.set_float32_matmul_precision(self._matmul_precision)

    def count_samples(self, batch: Batch) -> int:
        return len(batch[GLOBALS])

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Read now: during the step, lookahead may have raised the learning rate.
        normal = self.trainer.optimizers[0].param_groups[0]
        self._lr_and_weight_decay = (normal["lr"], normal["weight_decay"])

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        inputs, targets = self._unpack(batch)
        if self._board_area is None:
            self._board_area = inputs.planes[:, 0].float().sum((1, 2)).max()
        score = compiled_if(self.hparams["compile"], GoTask._training_score)
        total, metrics, self.train_metrics.largest_logit_bound = score(
            self, inputs, targets, self.seki.update(inputs, targets)
        )
        self.train_metrics.add_batch(metrics, len(inputs.planes), self._loop.measuring)
        # The lr is per sample, so the gradient must be the sum over all rows, which DDP and Lightning would average.
        return total * self._batches_per_step

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        statistics = gradients.gradient_statistics(self.network) if self.gradient_stats else None
        if self.network.arch.use_repvgg_learning_rate:
            gradients.double_centre_taps(self.network)
        loop = self._loop
        of_run = (self._optimizer, self._global_batch_size, self._optimizer_options.recipe)
        cap = recipes.gradient_cap(self.network.arch, loop.lr_scale, self.gnorm_clip_scale, *of_run)
        found = [weight.grad for group in optimizer.param_groups for weight in group["params"]]
        norm = gradients.clip_gradients([gradient for gradient in found if gradient is not None], cap)
        self.divergence.note(norm)
        self.train_metrics.add_step(norm, (*self._lr_and_weight_decay, cap), statistics, loop.measuring)

    def after_optimizer_step(self) -> None:
        def line(is_logged: bool) -> dict[str, float]:
            self._check_divergence()
            return self.training_line()

        if publish_training_line(self.trainer, line):
            self.train_metrics.start_next_line()

    def training_line(self) -> dict[str, float]:
        """The training metrics as they stand. All ranks must call this together."""
        window = data.window if isinstance(data := internals.datamodule_of(self.trainer), GoDataModule) else None
        return self.train_metrics.line() | dict(
            zip(("window_start_batch", "window_end_batch"), window or (), strict=False)
        )

    def is_empty(self, batch: Batch) -> bool:
        return bool(batch.get(rows.IS_PADDING))

    def score_batch(self, batch: Batch) -> Scores:
        sums = self._score(*self._unpack(batch), EVALUATION_SEKI_SCALE)[1]
        return dict(zip(self.loss.names, sums, strict=True)), self.count_samples(batch)

    def compute_metrics(self, sums: dict[str, float], count: float) -> dict[str, float]:
        line = super().compute_metrics(sums, count) | {"wsum": sums["wsum"], "nsamp": count}
        if not self.scored_split.endswith("_live"):
            line |= zip(self.train_metrics.norm_names, self.train_metrics.weight_norms().tolist(), strict=True)
            if self.trainer.state.fn == "fit":
                line |= {f"{name}_train": value for name, value in self.train_metrics.totals().items()}
        self.last_validation = self.last_validation or line
        return line

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Tensor]:
        """The raw outputs of the main heads."""
        main = self(*rows.unpack_inputs(batch))[0]
        kept = 0 if self.is_empty(batch) else None
        return {name: getattr(main, name)[:kept].float() for name in PREDICTED}

    @torch.no_grad()
    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Draw the policy and the ownership for a few validation positions."""
        from lightning_tasks.go.plots import draw_positions

        batch = datamodule.example_batch(_EXAMPLE_POSITIONS) if isinstance(datamodule, GoDataModule) else None
        if batch is None:
            return []
        inputs, targets = self._unpack(self.transfer_batch_to_device(batch, self.device, 0))
        return [draw_positions(inputs, targets, self(*inputs)[0], folder / "positions.png")]

    def exportable(self) -> Exportable:
        return exportable_network(self.network)

    def training_state(self) -> dict[str, Any]:
        self._check_divergence()
        return {
            "samples": Counters.of(self.trainer).samples,
            "norm_baseline": self.weight_norm_baselines["normal"] + self.weight_norm_baselines.get("input", 0),
            "norm_baselines": dict(self.weight_norm_baselines),
            "last_validation": self.last_validation,
            "board_size": None if self._board_area is None else math.isqrt(int(self._board_area)),
            "began_as_engine_file": self._began_as_engine_file,
            "non_finite_streak": int(self.divergence.streak),
            "ranks": ranks.gather({"seki": self.seki.state_dict(), "train_metrics": self.train_metrics.state_dict()}),
        } | self._regularisers.state_dict()

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        rank, world_size = ranks.rank_and_world_size()
        self.weight_norm_baselines = dict(state["norm_baselines"])
        self._regularisers.load_state_dict(state, self.network)
        self.last_validation = state["last_validation"]
        self._board_area = state["board_size"] and torch.tensor(state["board_size"] ** 2, device="cpu")
        self._began_as_engine_file = state["began_as_engine_file"]
        self.loss.options = self._loss_options()
        self.divergence = DivergenceWatch(state["non_finite_streak"])
        self.seki.load_state_dict(state["ranks"][rank % len(state["ranks"])]["seki"])
        self.train_metrics.load_states([saved["train_metrics"] for saved in state["ranks"][rank::world_size]])

    @property
    def _loop(self) -> Coordinator:
        """Without any of our callbacks, a new coordinator has the neutral values."""
        return Coordinator.find(self.trainer) or Coordinator()

    @property
    def _batches_per_step(self) -> int:
        return self.trainer.world_size * self.trainer.accumulate_grad_batches

    def _check_divergence(self) -> None:
        has_scaler = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        self.divergence.check(self.trainer.global_step, has_scaler)

    def _unpack(self, batch: Batch) -> tuple[rows.Inputs, rows.Targets]:
        return rows.unpack_inputs(batch), rows.unpack_targets(batch, self.network.arch.has_q_values)

    def _score(self, inputs: rows.Inputs, targets: rows.Targets, seki_scale: Tensor | float) -> tuple[Tensor, Tensor]:
        heads = self(*inputs)
        with torch.autocast(self.device.type, enabled=False):
            return self.loss(heads, inputs, targets, seki_scale)

    def _training_score(
        self, inputs: rows.Inputs, targets: rows.Targets, seki_scale: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """With the regularisers, and the largest bound on an attention logit if those are penalised."""
        bounds: list[Tensor] = []
        heads = self(*inputs) if self._regularisers.logit_cap is None else self.network(*inputs, logit_bounds=bounds)
        with torch.autocast(self.device.type, enabled=False):
            total, metrics = self.loss(heads, inputs, targets, seki_scale)
        terms, largest = self._regularisers(heads[0], bounds, inputs, targets)
        for term, factor in zip(terms, self._regularisers.factors.values(), strict=True):
            total, metrics = total + factor * term, torch.cat([metrics, term.detach()[None]])
        return total, metrics, largest

    def _start_evaluation(self) -> None:
        self._scores, self.last_validation = {}, {}


def _named_network(kind: str | None, architecture: Mapping[str, Any] | None) -> GoNetwork:
    if kind is None and not architecture:
        raise SettingError("kind", "give a model name such as b6c96, or an architecture, or init_from.")
    config = ({} if kind is None else config_for_kind(kind)) | dict(architecture or {})
    try:
        return GoNetwork(config)
    except SettingError as error:
        raise SettingError(f"architecture.{error.key}", error.problem) from error
