"""The LightningModule that connects KataGo's network, losses and optimiser."""

import math
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from lightning_tasks.callbacks.adaptive_weight_decay import half_squared_norm
from lightning_tasks.callbacks.coordinator import Coordinator
from lightning_tasks.components.gradients import gradients_of
from lightning_tasks.components.means import publish_training_line
from lightning_tasks.components.modes import at_least_float32
from lightning_tasks.components.task import GradientTask, Scores
from lightning_tasks.core.config import takes
from lightning_tasks.core.errors import InputError, SettingError
from lightning_tasks.datamodules.go import rows
from lightning_tasks.datamodules.go.arrays import GLOBAL_TARGETS, GLOBALS, METADATA, POLICY_TARGETS
from lightning_tasks.datamodules.go.module import GoDataModule
from lightning_tasks.datamodules.go.row_file import game_lots
from lightning_tasks.datamodules.go.spec import GoRequirements, GoSpec
from lightning_tasks.go import recipe
from lightning_tasks.go.config import GoConfig
from lightning_tasks.go.distillation import StudentLoss
from lightning_tasks.go.engine.process import PUBLISHED_NETWORKS, is_engine_file
from lightning_tasks.go.layers.heads import HeadOutputs
from lightning_tasks.go.losses import EVALUATION_SEKI_SCALE, GoLoss, SekiScale
from lightning_tasks.go.network import PREDICTED, GoNetwork, exportable_network
from lightning_tasks.go.original import SavedNetwork, read_saved_network
from lightning_tasks.go.regularisers import Regularisers
from lightning_tasks.go.teacher import Teacher
from lightning_tasks.go.training_metrics import DivergenceWatch, TrainingMetrics
from lightning_tasks.runtime import internals, ranks
from lightning_tasks.runtime.counters import Counters
from lightning_tasks.runtime.hooks import Exportable, parameter_count
from lightning_tasks.runtime.total_batch import total_batch_size

Batch = Mapping[str, Any]
_PARTS = 16  # into which the games of a small evaluation fall
_EXAMPLE_POSITIONS = 5
_ONE_THREAD_CHANNELS = 16
_SETTINGS_OF_ROW_TARGETS = (
    *("soft_policy_weight_scale", "disable_optimistic_policy", "meta_kata_only_soft_policy", "value_loss_scale"),
    *("td_value_loss_scales", "seki_loss_scale", "variance_time_loss_scale", "scoring_loss_scale"),
    *("q_score_weighting", "detach_score_stdev", "distillation_scale"),
)


class _Rows(NamedTuple):
    """An unpacked batch. A student has no ``targets``, and a ``lesson`` is there only if a loss reads it."""

    inputs: rows.Inputs
    columns: Tensor
    targets: rows.Targets | None
    lesson: rows.Lesson | None


class GoTask(GradientTask):
    """KataGo's Go networks and losses, with its training recipe of December 2024 or of v1.17.

    The learning rate is KataGo's at scale 1. Its schedule and warm-up, adaptive weight decay, the renorm limits,
    lookahead and weight averaging are callbacks.
    """

    config: GoConfig
    headline_metrics: tuple[str, ...] = ("p0loss", "vloss", "pacc1")
    share_metrics = ("pacc1",)
    _workload = "go"

    @takes(GoConfig, GoSpec)
    def __init__(self, config: GoConfig, spec: GoSpec | None = None) -> None:
        if config.is_student and config.teacher is None:
            raise SettingError("teacher", f"give the network to learn from, as a .bin.gz file. {PUBLISHED_NETWORKS}")
        saved = None if config.init_from is None else read_saved_network(config.init_from, config.init_weights)
        network = GoNetwork(config.katago_config()) if saved is None else saved.fresh_network()
        kind = config.kind if saved is None else None
        super().__init__(config.changed(kind=kind, architecture=network.config), spec, started_from=saved)
        self.network = network
        is_v117 = recipe.follows_v117(network.arch, config.recipe)
        recipe.optimizer_groups(network, 1, config)  # refuses the settings that do not fit this network
        baseline = float(half_squared_norm(recipe.parameter_groups(self.network)["normal"].values()))
        inputs = recipe.v117_parameter_groups(self.network)["input"].values()
        input_fraction = float(half_squared_norm(inputs)) / baseline
        self.initial_samples, self.seki = 0, SekiScale()
        if saved is not None:
            saved.load_into(self.network)
            baseline = saved.norm_baseline or baseline
            if config.init_counters:
                self.initial_samples, self.seki = saved.samples, SekiScale(*saved.seki_average)
        self.weight_norm_baselines = {"normal": baseline}
        if config.optimizer != "sgd" or is_v117:  # these steer the layers that read the inputs apart
            self.weight_norm_baselines = {"normal": (1 - input_fraction) * baseline, "input": input_fraction * baseline}
        if saved is not None and is_v117:
            self.weight_norm_baselines |= saved.v117_baselines

        self.loss = GoLoss(network.arch, config, saved is not None and is_engine_file(saved.path))
        self._board_area: Tensor | None = None  # of the largest board in the first batch that was trained on
        self._regularisers = Regularisers(config, self.network)
        self._student_loss = StudentLoss(network.arch, config)
        self._loss_names = self._student_loss.names if config.is_student else self.loss.names
        if config.is_student:
            self.headline_metrics = ("policy_kl", "value_kl", "pacc1")
        self.teacher: Teacher | None = None
        if (config.is_student or config.keeps_judgement) and (source := config.teacher or saved):
            self.teacher = Teacher(source, only_played=not config.is_student)
        names = [*self._loss_names, *self._regularisers.factors]
        self.train_metrics = TrainingMetrics(self.network, names, config, averages_norms=not is_v117)
        self.divergence = DivergenceWatch()
        self._lr_and_weight_decay = (0.0, 0.0)
        self._matmul_precision: str | None = None  # to go back to
        self.last_validation: dict[str, float] = {}

    def unused_settings(self, stage: str) -> dict[str, str]:
        unused = super().unused_settings(stage)
        if self.initial_weights is not None:
            unused |= dict.fromkeys(("kind", "architecture"), "the architecture is that of model.init_from")
        if self.config.is_student:
            unused |= dict.fromkeys(_SETTINGS_OF_ROW_TARGETS, "the network learns the outputs of model.teacher")
        elif not self.config.keeps_judgement:
            unused["teacher"] = "model.targets is rows, and there is no model.distillation_scale"
        if stage == "fit" and self.config.optimizer == "sgd":
            unused["adaptive_lr_factor"] = "model.optimizer is sgd"
        if stage == "fit" and "muon" not in self.config.optimizer:
            unused |= dict.fromkeys(("muon_adam_lr_factor", "ns_steps"), f"model.optimizer is {self.config.optimizer}")
        if stage == "fit" and self.config.attn_logit_penalty_cap is None:
            penalty = ("attn_logit_penalty_coeff", "attn_logit_penalty_batch_frac")
            unused |= dict.fromkeys(penalty, "there is no model.attn_logit_penalty_cap")
        return unused

    def forward(self, planes: Tensor, global_inputs: Tensor, metadata: Tensor | None = None) -> list[HeadOutputs]:
        """Return the outputs of the main heads, then those of the intermediate heads if the network has them."""
        return self.network(planes, global_inputs, metadata)

    @property
    def useful_threads(self) -> int | None:  # type: ignore[override]
        """One thread for the smallest networks, whose operations are too short to be shared out on a CPU."""
        is_small = self.network.arch.trunk_num_channels <= _ONE_THREAD_CHANNELS
        return 1 if is_small and self.config.teacher is None else None

    def describe(self) -> str:
        arch = self.network.arch
        shape = f"{len(arch.block_kind)} blocks of {arch.trunk_num_channels} channels, {arch.norm_kind}"
        return f"{self.config.kind or shape}, {parameter_count(self):,} parameters"

    def data_requirements(self) -> GoRequirements:
        """Return the optional arrays that the network or the loss reads, and any teacher whose outputs it needs."""
        needs_metadata = self.network.metadata_encoder is not None or self.config.meta_kata_only_soft_policy
        return GoRequirements(frozenset([METADATA] if needs_metadata else []), self.teacher, not self.config.is_student)

    def adapt_to(self, spec: Any, stage: str) -> None:
        """Refuse rows that lack what this network or loss reads. The network fits any board, so nothing is resized."""
        if not isinstance(spec, GoSpec):
            return
        if spec.is_sample and stage == "fit" and self.config.keeps_judgement:
            raise InputError("data.path: give the SGF games to fine-tune on, as a file, a folder or a zip.")
        if path := spec.files_without.get(METADATA):
            raise InputError(
                f"{path}: lacks {METADATA}, which a -meta network and model.meta_kata_only_soft_policy "
                "need. Give rows that have it as data.path, or do without them."
            )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._place_teacher()
        if (precision := self.trainer.precision) in ("16-true", "bf16-true"):
            raise InputError(f"trainer.precision: {precision} loses the targets' digits. Use {precision[:-4]}mixed.")
        if stage == "fit" and self.trainer.gradient_clip_val:
            raise InputError("trainer.gradient_clip_val: GoTask clips by itself. Use model.gnorm_clip_scale instead.")

    def batches_that_repay_compiling(self, device: torch.device) -> float:
        """Count fewer on a GPU, where the masked norms gain far more from being fused than torch's own layers."""
        return 2_000 if device.type == "cuda" else math.inf

    def create_optimizer(self) -> Optimizer:
        batch_size = total_batch_size(self.trainer)
        if batch_size is None:
            raise InputError("GoTask's weight decay follows the batch size. Give its loader a batch_size attribute.")
        self._global_batch_size = batch_size
        return recipe.create_optimizer(self.network, self._global_batch_size, self.config)

    def on_train_start(self) -> None:
        # With plain SGD no setting has a say in the learning rates, and a user's scheduler may have moved them.
        if not self.config.is_plain_sgd:
            super().on_train_start()
        if self.config.keeps_judgement and self.teacher is None:
            remedy = "Give init_from, or a teacher."
            raise SettingError("distillation_scale", f"needs the network whose judgement is kept. {remedy}")
        self._matmul_precision = torch.get_float32_matmul_precision() if self.config.tf32_matmul else None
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
        unpacked = self._unpack(batch, with_lesson=True)
        inputs, targets = unpacked.inputs, unpacked.targets
        if self._board_area is None:
            self._board_area = inputs.planes[:, 0].float().sum((1, 2)).max()
        seki_scale = 0.0 if targets is None else self.seki.update(inputs, targets, self.slot(batch_idx))
        total, metrics, bound = self.compiler.call(GoTask._training_score, self, unpacked, seki_scale)
        self.train_metrics.largest_logit_bound = bound
        self.train_metrics.add_batch(metrics, len(inputs.planes), self._loop.measuring)
        # The lr is per sample, so the gradient must be the sum over all rows, which DDP and Lightning would average.
        return total * self._batches_per_step

    def configure_gradient_clipping(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        statistics = recipe.gradient_statistics(self.network) if self.config.gradient_stats else None
        if self.network.arch.use_repvgg_learning_rate:
            recipe.double_centre_taps(self.network)
        loop = self._loop
        cap = recipe.gradient_cap(self.network.arch, loop.lr_scale, self._global_batch_size, self.config)
        gradients = gradients_of(optimizer)
        limit = self.compiler.numbers("cap", [cap], gradients[0])[0]
        norm = self.compiler.call(recipe.clip_gradients, gradients, limit, changes=gradients)
        self.divergence.note(norm)
        self.train_metrics.add_step(norm, (*self._lr_and_weight_decay, cap), statistics, loop.measuring)

    def after_optimizer_step(self) -> None:
        def line(is_logged: bool) -> dict[str, float]:
            self._check_divergence()
            return self.training_line()

        if publish_training_line(self.trainer, line):
            self.train_metrics.start_next_line()

    def training_line(self) -> dict[str, float]:
        """Return the current training metrics. All ranks must call this together."""
        window = data.window if isinstance(data := internals.datamodule_of(self.trainer), GoDataModule) else None
        ends = {} if window is None else {"window_start_batch": window[0], "window_end_batch": window[1]}
        return self.train_metrics.line() | ends

    def is_empty(self, batch: Batch) -> bool:
        return bool(batch.get(rows.IS_PADDING))

    def score_batch(self, batch: Batch) -> Scores:
        unpacked = self._unpack(batch, with_lesson=self.config.is_student)
        scored = self(*unpacked.inputs), unpacked
        if self.wants_parts:  # a game's rows are alike, so a part holds whole games
            parts = torch.from_numpy(game_lots(batch[GLOBAL_TARGETS].cpu().numpy()) * _PARTS).long()
            for part in parts.unique().tolist():
                chosen = (parts == part).nonzero()[:, 0].to(self.device)
                sums = self._sums(*tree_map_only(Tensor, itemgetter(chosen), scored))
                self.add_part({name: sums[name] for name in ("loss", *self.headline_metrics)}, len(chosen), part)
        return self._sums(*scored), self.count_samples(batch)

    def compute_metrics(self, sums: dict[str, float], count: float) -> dict[str, float]:
        line = super().compute_metrics(sums, count) | {"wsum": sums["wsum"], "nsamp": count}
        if not self.scored_split.endswith("_live"):
            line |= self.train_metrics.present_norms()
            if self.trainer.state.fn == "fit":
                line |= {f"{name}_train": value for name, value in self.train_metrics.totals().items()}
        self.last_validation = self.last_validation or line
        return line

    def predict_step(self, batch: Batch, batch_idx: int = 0) -> dict[str, Tensor]:
        """Return the raw outputs of the main heads."""
        main = self(*rows.unpack_inputs(batch))[0]
        kept = 0 if self.is_empty(batch) else None
        return {name: getattr(main, name)[:kept].float() for name in PREDICTED}

    def predict_held_out(self, batch: Batch, batch_idx: int) -> dict[str, Tensor]:
        """Add each row's policy and global targets, among which are its game's hash and its turn."""
        plain = {name: part for name, part in batch.items() if name not in (rows.SYMMETRY, rows.HISTORY_KEPT)}
        targets = {name: batch[name] for name in (POLICY_TARGETS, GLOBAL_TARGETS) if name in batch}
        return self.predict_step(plain) | targets

    @torch.no_grad()
    def draw_figures(self, datamodule: Any, folder: Path) -> list[Path]:
        """Draw the policy and the ownership for a few validation positions."""
        from lightning_tasks.go.plots import draw_positions

        batch = datamodule.example_batch(_EXAMPLE_POSITIONS) if isinstance(datamodule, GoDataModule) else None
        if batch is None:
            return []
        moved = self.transfer_batch_to_device(batch, self.device, 0)
        inputs, teacher = rows.unpack_inputs(moved), self.teacher if self.config.is_student else None
        targets = rows.unpack_targets(moved) if teacher is None else teacher.lesson(inputs)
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
            "began_as_engine_file": self.loss.began_as_engine_file,
            "non_finite_streak": int(self.divergence.streak),
            "ranks": ranks.gather({"seki": self.seki.state_dict(), "train_metrics": self.train_metrics.state_dict()}),
        } | self._teacher_state()

    def load_training_state(self, state: dict[str, Any], settings: Mapping[str, Any]) -> None:
        rank, world_size = ranks.rank_and_world_size()
        self.weight_norm_baselines = dict(state["norm_baselines"])
        self._load_teacher_state(state)
        self.last_validation = state["last_validation"]
        self._board_area = state["board_size"] and torch.tensor(state["board_size"] ** 2, device="cpu")
        self.loss.began_as_engine_file = state["began_as_engine_file"]
        self.divergence = DivergenceWatch(state["non_finite_streak"])
        self.seki.load_state_dict(state["ranks"][rank % len(state["ranks"])]["seki"])
        self.train_metrics.load_states([saved["train_metrics"] for saved in state["ranks"][rank::world_size]])

    @property
    def _loop(self) -> Coordinator:
        """The callbacks' coordinator, or a new one with neutral values if none of our callbacks is in use."""
        return Coordinator.find(self.trainer) or Coordinator()

    @property
    def _batches_per_step(self) -> int:
        return self.trainer.world_size * self.trainer.accumulate_grad_batches

    def _check_divergence(self) -> None:
        has_scaler = getattr(self.trainer.precision_plugin, "scaler", None) is not None
        self.divergence.check(self.trainer.global_step, has_scaler)

    def _place_teacher(self) -> None:
        if self.teacher is not None and (trainer := internals.trainer_of(self)) is not None:
            self.teacher.device = trainer.strategy.root_device

    def _teacher_state(self) -> dict[str, Any]:
        """Return the hash of a teacher that has a file. The starting network may have none later, so it is saved."""
        if self.teacher is None:
            return {}
        return {"teacher_key": self.teacher.key} if self.config.teacher else {"teacher": self.teacher.saved.weights}

    def _load_teacher_state(self, state: dict[str, Any]) -> None:
        if "teacher" in state and self.config.keeps_judgement and self.config.teacher is None:
            start = SavedNetwork(Path("the starting network"), self.network.config, state["teacher"], "live")
            self.teacher = Teacher(start, only_played=True)
            self._place_teacher()
        elif self._stage == "fit" and self.teacher and state.get("teacher_key", self.teacher.key) != self.teacher.key:
            raise SettingError(
                "teacher",
                f"{self.config.teacher} is not the network that has taught this run so far. Give that one, or start a "
                "new run from this one's weights with init_from.",
            )

    def _unpack(self, batch: Batch, with_lesson: bool) -> _Rows:
        inputs, lesson = rows.unpack_inputs(batch), rows.unpack_lesson(batch)
        if with_lesson and lesson is None and self.teacher is not None:  # live data, or a loader of the user's
            lesson = self.teacher.lesson(inputs)
        targets = None if self.config.is_student else rows.unpack_targets(batch, self.network.arch.has_q_values)
        return _Rows(inputs, at_least_float32(batch[GLOBAL_TARGETS]), targets, lesson)

    def _losses(self, heads: list[HeadOutputs], unpacked: _Rows, seki_scale: Tensor | float) -> tuple[Tensor, Tensor]:
        inputs, columns, targets, lesson = unpacked
        with torch.autocast(self.device.type, enabled=False):
            if targets is None and lesson is not None:
                return self._student_loss(heads, inputs, lesson, columns)
            return self.loss(heads, inputs, targets, seki_scale)

    def _sums(self, heads: list[HeadOutputs], unpacked: _Rows) -> dict[str, Tensor]:
        return dict(zip(self._loss_names, self._losses(heads, unpacked, EVALUATION_SEKI_SCALE)[1], strict=True))

    def _training_score(self, unpacked: _Rows, seki_scale: Tensor | float) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the loss with its regularisers, the metrics, and the largest bound on a penalised attention logit."""
        inputs = unpacked.inputs
        bounds: list[Tensor] = []
        has_penalty = self.config.attn_logit_penalty_cap is not None
        heads = self.network(*inputs, logit_bounds=bounds) if has_penalty else self(*inputs)
        total, metrics = self._losses(heads, unpacked, seki_scale)
        terms, largest = self._regularisers(heads[0], bounds, inputs, unpacked.lesson, unpacked.columns)
        for term, factor in zip(terms, self._regularisers.factors.values(), strict=True):
            total, metrics = total + factor * term, torch.cat([metrics, term.detach()[None]])
        return total, metrics, largest

    def _start_evaluation(self) -> None:
        self._scores, self.last_validation = {}, {}
