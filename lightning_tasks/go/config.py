"""The settings of ``GoTask``."""

from collections.abc import Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from lightning_tasks.core.config import COMMON, FIXED, NEUTRAL, STAGED, TRAINING, GradientTaskConfig, Weights, setting
from lightning_tasks.core.errors import SettingError
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.engine.process import PUBLISHED_NETWORKS, is_engine_file
from lightning_tasks.go.kinds import config_for_kind
from lightning_tasks.go.report import STRENGTH, loop_files


class GoConfig(GradientTaskConfig):
    """The network, the losses and the optimiser. The learning rate is KataGo's, times ``staged_lr.scale``."""

    found_elsewhere = MappingProxyType({"batch_size": "data.batch_size", "lr": "staged_lr.scale"})
    report_charts = (STRENGTH,)

    kind: str | None = setting("b2c16", FIXED, COMMON)
    """KataGo's name of the network, such as b6c96 or b18c384nbt-fson-mish."""
    architecture: dict[str, Any] | None = setting(None, FIXED)
    """Keys of KataGo's model config that override those of ``kind``. Without a kind, this is the whole config."""
    init_from: Path | None = setting(None, FIXED, COMMON)
    """A checkpoint, ours or KataGo's, or an engine file to start from. Its architecture replaces ``kind`` and
    ``architecture``."""
    init_weights: Weights = setting("auto", FIXED)
    """Which weights to take from ``init_from``: live, averaged, or auto for those that its run validated."""
    init_counters: bool = setting(False, FIXED)
    """Also take over the sample count of ``init_from``, which places the schedule, and its seki average."""
    soft_policy_weight_scale: float = setting(8.0, at_least=0)
    """The weight of the two soft policy losses."""
    disable_optimistic_policy: bool = setting(False)
    """Train the two optimistic policies on all rows equally."""
    meta_kata_only_soft_policy: bool = setting(False)
    """Train the soft policies only on rows whose metadata says that they come from KataGo's self-play."""
    value_loss_scale: float = setting(0.6, at_least=0)
    """The weight of the loss on the game's result."""
    td_value_loss_scales: Sequence[float] = setting((0.6, 0.6, 0.6), at_least=0)
    """The weights of the TD value losses at the long, middle and short horizon."""
    seki_loss_scale: float = setting(1.0, at_least=0)
    """The weight of the seki loss."""
    variance_time_loss_scale: float = setting(1.0, at_least=0)
    """The weight of the variance time loss."""
    scoring_loss_scale: float = setting(0.5, at_least=0)
    """The weight of the scoring loss. KataGo v1.17 uses 0.25."""
    q_score_weighting: Literal["visits", "sqrt_visits"] = setting("visits")
    """How each move's score q-value is weighted in the loss. KataGo v1.17 uses visits."""
    main_loss_scale: float | None = setting(None, at_least=0)
    """The weight of the main heads' losses. The default is 1, or 0.5 with intermediate heads, or 0.2 for -bnh."""
    intermediate_loss_scale: float | None = setting(None, at_least=0)
    """The weight of the intermediate heads' losses. The default is 0.5, or 0.8 for -bnh."""
    gnorm_clip_scale: float = setting(1.0, STAGED, TRAINING, above=0)
    """A factor on the cap of the gradient norm."""
    gradient_stats: bool = setting(False, NEUTRAL, TRAINING)
    """Log the size of every weight tensor and of its gradient."""
    train_metrics_decay: float = setting(0.999, NEUTRAL, TRAINING, at_least=0, at_most=1)
    """The decay per batch of the moving means that are logged as the training losses."""
    optimizer: Literal["sgd", "adamw", "muon", "normuon"] = setting("sgd", FIXED, COMMON)
    """The optimiser, with KataGo's settings for it. Both kinds of Muon train the blocks' weights, and leave the other
    parameters to AdamW."""
    adaptive_lr_factor: float = setting(1.0, COMMON, TRAINING, above=0)
    """A factor on the learning rate of AdamW and Muon. Unlike staged_lr.scale, it leaves the weight decay alone."""
    muon_adam_lr_factor: float = setting(1.0, TRAINING, above=0)
    """With Muon, a further factor on the learning rate of the parameters that AdamW trains."""
    recipe: Literal["dec2024", "v1.17"] | None = setting(None, FIXED)
    """The version of KataGo whose SGD settings and checkpoint layout are used. The default is dec2024, or v1.17 for a
    network with transformer blocks or an RMS norm."""
    head_lr_factor: float = setting(0.5, TRAINING, at_least=0)
    """A factor on the learning rate of the heads."""
    noreg_lr_factor: float = setting(1.0, TRAINING, at_least=0)
    """A factor on the learning rate of biases, betas and the other parameters that have almost no weight decay."""
    input_wd_factor: float = setting(1.0, TRAINING, at_least=0)
    """A factor on the weight decay of the layers that read the inputs. The SGD of dec2024 does not support it."""
    normal_wd_factor: float = setting(1.0, TRAINING, at_least=0)
    """A factor on the weight decay of the blocks' weights, except those of attention."""
    normal_attn_wd_factor: float = setting(1.0, TRAINING, at_least=0)
    """A factor on the weight decay of the attention weights."""
    ns_steps: int = setting(5, TRAINING, at_least=1, at_most=100)
    """The number of Muon's Newton-Schulz iterations."""
    attn_logit_penalty_cap: float | None = setting(None, TRAINING, at_least=0)
    """Penalise the attention heads whose logits could exceed this value."""
    attn_logit_penalty_coeff: float = setting(0.001, TRAINING, at_least=0)
    """The weight of the penalty on attention logits."""
    attn_logit_penalty_batch_frac: float = setting(1.0, TRAINING, above=0, at_most=1)
    """The fraction of each batch on which the penalty on attention logits is computed."""
    tf32_matmul: bool = setting(False, TRAINING)
    """Let float32 matrix products use TF32 during training."""
    detach_score_stdev: bool | None = setting(None)
    """Keep the predicted score deviation from following the score belief. By default this is on if the network began
    as an engine file, whose untrained score belief would pull the deviation away."""
    distillation_scale: float = setting(0.0, TRAINING, at_least=0)
    """The weight of a loss that keeps the value, score, ownership and passing of ``teacher``, or else of
    ``init_from``, on rows from SGF games."""
    teacher: Path | None = setting(None, COMMON)
    """A network to learn from: an engine file, a checkpoint of ours or of KataGo, or a run folder."""
    targets: Literal["rows", "teacher"] | None = setting(None)
    """What is learned and scored: the rows' own targets, or all of the teacher's outputs. The default is the teacher's,
    if there is one and no ``distillation_scale``."""

    def check(self) -> None:
        super().check()
        if len(self.td_value_loss_scales) != 3:
            raise SettingError("td_value_loss_scales", "give three numbers, for the long, middle and short horizon.")
        if self.init_from is None and (self.kind is not None or self.architecture):
            self.katago_config()

    @classmethod
    def config_for_file(cls, path: Path) -> dict[str, Any] | None:
        """Let a model file of KataGo's engine stand in for a run."""
        if not is_engine_file(path):
            return None
        model = {"class_path": "GoTask", "init_args": {"init_from": str(path)}}
        return {"model": model, "data": {"class_path": "GoDataModule"}}

    @classmethod
    def report_figures(cls, run: Path) -> list[Path]:
        return loop_files(run, "elo.png")

    def katago_config(self) -> dict[str, Any]:
        """Return the checked model config that ``kind`` and ``architecture`` stand for."""
        if self.kind is None and not self.architecture:
            if self.distillation_scale:
                raise SettingError(
                    "init_from", f"give the network to fine-tune, as a .bin.gz file. {PUBLISHED_NETWORKS}"
                )
            raise SettingError("kind", "give a model name such as b6c96, or an architecture, or init_from.")
        keys = ({} if self.kind is None else config_for_kind(self.kind)) | (self.architecture or {})
        try:
            Architecture.from_config(keys)
        except SettingError as error:
            raise SettingError(f"architecture.{error.key}", error.problem) from error
        return keys

    @property
    def is_student(self) -> bool:
        """Whether the teacher's outputs replace the rows' targets."""
        if self.targets is None:
            return self.teacher is not None and not self.distillation_scale
        return self.targets == "teacher"

    @property
    def keeps_judgement(self) -> bool:
        """Whether the rows' targets are learned together with a teacher's judgement."""
        return bool(self.distillation_scale) and not self.is_student

    @property
    def weight_decay_factors(self) -> dict[str, float]:
        """The factors on the weight decay, by parameter group."""
        return {
            "input": self.input_wd_factor,
            "normal": self.normal_wd_factor,
            "normal_attn": self.normal_attn_wd_factor,
        }

    @property
    def is_plain_sgd(self) -> bool:
        """Whether the optimiser is KataGo's default one, with none of its learning rates or weight decays changed."""
        plain, names = GoConfig(), ("optimizer", "recipe", "head_lr_factor", "noreg_lr_factor", "weight_decay_factors")
        return all(getattr(self, name) == getattr(plain, name) for name in names)
