"""KataGo's model config, with checks. An unknown key could change what the weights mean, so none is ignored."""

import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from lightning_tasks.core import checks
from lightning_tasks.core.config import Config, setting
from lightning_tasks.core.errors import SettingError, suggest

_BOTTLENECKS = ("bottle", "bottle1", "bottle2", "bottle3", "bottlenest2", "bottlenest3", "bottlenest2bottlenest2")
BLOCK_KINDS = ("regular", *_BOTTLENECKS)
POOLING_SUFFIX = "gpool"
ATTENTION, GATED_FFN, PLAIN_FFN = "attnrope", "ffnsg", "ffng"
# What lies between the two units of each nested kind of transformer block.
NESTED_TRANSFORMERS = {
    "bottlenest2transformerropesg": [ATTENTION, GATED_FFN] * 2,
    "bottlenest3transformerropesg": [ATTENTION, GATED_FFN] * 3,
    "bottlenest2transformerrope": [ATTENTION, PLAIN_FFN] * 2,
}
TRANSFORMER_KINDS = (ATTENTION, GATED_FFN, PLAIN_FFN, *NESTED_TRANSFORMERS)
EXPERIMENT = "an experiment of KataGo v1.17 that no engine can run, so it is not implemented"
_EXPERIMENT_KEYS = re.compile(
    r"attention_qk_norm|transformer_ffn_depthwise_conv|inline_registers|attention_num_rw_registers|[gt]ab_\w+"
    r"|use_trunk_channel_gate|use_trunk_residual_backout|trunk_residual_backout_noreg|rmsnorm_spatial_cgroup_size"
)
_EXPERIMENT_BLOCKS = re.compile(r"dilatedbottlenest2|(attn|bottlenest2transformer)(rope)?[gt]ab(sg)?")
# The variance by which initialisation makes up for each activation.
SQUARED_GAINS = {
    "relu": 2.0,
    "elu": 1.55052,
    "mish": 2.210277,
    "gelu": 2.351718,
    "hardswish": 2.0,
    "silu": 2.0,
    "identity": 1.0,
}
MAX_CHANNELS = 8192
MAX_BLOCKS = 1000
LOGIT_BOUND_LIMIT = 25_000.0  # half-precision engines hide off-board keys by adding -30,000


def _width(default: Any = ...) -> Any:
    """Declare a number of channels or heads, which is required unless it has a default."""
    return setting(default, at_least=1, at_most=MAX_CHANNELS)


class Architecture(Config):
    """A network's architecture. The fields are the keys of a KataGo checkpoint's ``config``."""

    version: int = setting(..., at_least=10, at_most=17)
    norm_kind: Literal["fixup", "fixscale", "bnorm", "brenorm", "fixbrenorm", "fixscaleonenorm"]
    trunk_num_channels: int = _width()
    mid_num_channels: int = _width()
    gpool_num_channels: int = _width()
    block_kind: list[tuple[str, str]]
    p1_num_channels: int = _width()
    g1_num_channels: int = _width()
    v1_num_channels: int = _width()
    sbv2_num_channels: int = _width()
    num_scorebeliefs: int = _width()
    v2_size: int = _width()
    bnorm_epsilon: float = setting(1e-4, above=0)
    bnorm_running_avg_momentum: float = setting(0.001, at_least=0, at_most=1)
    initial_conv_1x1: bool = False
    use_attention_pool: bool = False
    num_attention_pool_heads: int = _width(1)
    outermid_num_channels: int | None = _width(None)
    activation: str = "relu"
    bnorm_use_gamma: bool = False
    use_repvgg_init: bool = False
    use_repvgg_linear: bool = False
    use_repvgg_learning_rate: bool = False
    trunk_normless: bool = False
    has_intermediate_head: bool = False
    intermediate_head_blocks: int | None = None
    metadata_encoder: dict[str, int] | None = None
    gamma_weight_decay_center_1: bool = False
    predict_q_values: bool = False
    transformer_heads: int | None = _width(None)
    transformer_kv_heads: int | None = _width(None)
    attention_query_head_dim: int | None = _width(None)
    attention_value_head_dim: int | None = _width(None)
    transformer_ffn_channels: int | None = _width(None)
    learnable_rope: bool = False
    rope_theta: float = setting(100.0, above=1)
    trunk_final_rmsnorm: bool = False
    trunk_rmsnorm_spatial: bool = False
    always_compute_pass_alive_under_suicide_rules: bool = False  # only the engine reads it
    initial_conv_5x5: bool = False  # our own key, for the networks of 2020 that KataGo's trainer no longer has

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Check a config dict. A SettingError names the key that is unknown, missing or out of range."""
        known = cls.model_fields
        for key, value in config.items():
            if not _EXPERIMENT_KEYS.fullmatch(str(key)):
                if key not in known:
                    raise SettingError(str(key), f"not implemented. {suggest(key, known)}")
            elif value:
                raise SettingError(key, f"{EXPERIMENT}. Choose a network without it.")
        return cls(**{key: value for key, value in config.items() if key in known})

    def check(self) -> None:
        checks.choice("activation", self.activation, SQUARED_GAINS)
        self._check_blocks()
        self._check_transformers()
        if self.has_intermediate_head:
            blocks = len(self.block_kind)
            checks.count("intermediate_head_blocks", self.intermediate_head_blocks, at_least=0, at_most=blocks)
        if self.predict_q_values and self.version < 16:
            raise SettingError("predict_q_values", f"version {self.version} has no q-values. Set version to 17.")
        if (encoder := self.metadata_encoder) is not None:
            for key in encoder:
                checks.choice("metadata_encoder", key, ("meta_encoder_version", "internal_num_channels"))
            version, width = encoder.get("meta_encoder_version", 1), encoder.get("internal_num_channels")
            checks.count("metadata_encoder.meta_encoder_version", version, at_most=1)
            checks.count("metadata_encoder.internal_num_channels", width, at_most=MAX_CHANNELS)

    def _check_blocks(self) -> None:
        blocks = self.block_kind
        if not 0 < len(blocks) <= MAX_BLOCKS:
            raise SettingError("block_kind", f"give a list of 1 to {MAX_BLOCKS} [name, kind] pairs.")
        for _, kind in blocks:
            if _EXPERIMENT_BLOCKS.fullmatch(kind):
                raise SettingError("block_kind", f"{kind} is {EXPERIMENT}. Choose a network without it.")
            pooling = [name + POOLING_SUFFIX for name in BLOCK_KINDS]
            checks.choice("block_kind", kind, [*BLOCK_KINDS, *pooling, *TRANSFORMER_KINDS])
        if not any(kind.endswith(POOLING_SUFFIX) for _, kind in blocks):
            return
        if self.gpool_num_channels >= self.mid_num_channels:
            raise SettingError("gpool_num_channels", "pooling blocks need fewer of these than mid_num_channels.")
        if self.use_attention_pool and self.gpool_num_channels % self.num_attention_pool_heads:
            raise SettingError("num_attention_pool_heads", "give a number that divides gpool_num_channels.")

    def _check_transformers(self) -> None:
        for kind in {kind for _, kind in self.block_kind if kind in TRANSFORMER_KINDS}:
            if kind != ATTENTION and self.transformer_ffn_channels is None:
                raise SettingError("transformer_ffn_channels", f"missing, and {kind} blocks need it. Add it.")
            if kind in (GATED_FFN, PLAIN_FFN):
                continue
            if self.transformer_heads is None:
                raise SettingError("transformer_heads", f"missing, and {kind} blocks need it. Add it.")
            width = self.trunk_num_channels if kind == ATTENTION else self.mid_num_channels
            heads, key_heads, query_width, value_width = self.attention_shape(width)
            if heads % key_heads:
                raise SettingError("transformer_kv_heads", f"got {key_heads}; give a divisor of the {heads} heads.")
            if query_width % 4 or not query_width:
                raise SettingError("attention_query_head_dim", f"is {query_width}; rotation needs a multiple of 4.")
            if not value_width or heads * max(query_width, value_width) > MAX_CHANNELS:
                raise SettingError("transformer_heads", f"give fewer, with 1 to {MAX_CHANNELS} channels in all.")

    def attention_shape(self, width: int) -> tuple[int, int, int, int]:
        """Return the numbers of query and key heads, and the widths of a query and a value, for a stream's width."""
        heads = self.transformer_heads or 1
        widths = (self.attention_query_head_dim or width // heads, self.attention_value_head_dim or width // heads)
        return heads, self.transformer_kv_heads or heads, *widths

    @property
    def has_q_values(self) -> bool:
        """Whether it predicts a value and a score for each move: always in version 16, and on request in 17."""
        return self.version == 16 or self.predict_q_values

    @property
    def has_parts_of_v117(self) -> bool:
        """Whether it has weights for which the recipe of December 2024 has no group."""
        return self.trunk_final_rmsnorm or any(kind in TRANSFORMER_KINDS for _, kind in self.block_kind)

    @property
    def needs_version_17(self) -> bool:
        """Whether the engine's file must be of version 17 to hold it."""
        return self.has_parts_of_v117 or self.always_compute_pass_alive_under_suicide_rules

    @property
    def needs_engine_117(self) -> bool:
        return self.needs_version_17 or self.version >= 17 or self.activation == "silu"

    @property
    def has_plain_ffn(self) -> bool:
        """Whether it has ungated FFN blocks, which the Eigen, CUDA and OpenCL engines refuse."""
        return any(PLAIN_FFN in NESTED_TRANSFORMERS.get(kind, [kind]) for _, kind in self.block_kind)

    @property
    def readers(self) -> list[str]:
        """The versions of KataGo's scripts that implement it."""
        doubly_nested = any("bottlenest2bottlenest2" in kind for _, kind in self.block_kind)
        old = self.version <= 15 and self.activation != "silu" and not self.has_parts_of_v117
        new = not (self.use_attention_pool or doubly_nested)
        return [name for name, reads in (("December 2024", old), ("v1.17", new)) if reads and not self.initial_conv_5x5]

    @property
    def input_kernel(self) -> int:
        return 5 if self.initial_conv_5x5 else 1 if self.initial_conv_1x1 else 3

    @property
    def policy_channels(self) -> int:
        """The number of policy outputs: move, reply and their soft forms, two optimistic policies, two q-values."""
        return 4 if self.version <= 11 else 8 if self.has_q_values else 6

    @property
    def has_fixed_scales(self) -> bool:
        """Whether constants keep the variance of the residual stream level."""
        return self.norm_kind in ("fixscale", "fixbrenorm", "fixscaleonenorm")

    @property
    def normalises_blocks(self) -> bool:
        """Whether the norms inside the blocks use batch statistics."""
        return self.norm_kind in ("bnorm", "brenorm", "fixbrenorm")
