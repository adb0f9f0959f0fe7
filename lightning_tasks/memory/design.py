"""The settings of an evolved memory: its features, its scoring network and its selection rule."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from lightning_tasks.core import checks
from lightning_tasks.core.errors import SettingError

RULES = ("threshold", "top_k", "learned_threshold", "probabilistic")
ACTIVATIONS = ("relu", "gelu", "silu", "tanh", "sigmoid")
PARTS = ("features", "scorer", "selection")


@dataclass(frozen=True)
class Design:
    """The defaults are the released memory of evo-memory. ``MemoryTask`` says what each setting means."""

    interval: int = 512
    cache_size: int | None = None
    selection: str = "threshold"
    threshold_shift: float = 0.0
    temperature: float = 1.0
    window: int = 32
    hop: int = 16
    ema: float = 0.99
    learned_ema: bool = False
    recency_features: int = 8
    recency_from: int = 0
    scorer: str = "bam"
    bam_width: int = 32
    bam_heads: int = 1
    bam_bias: bool = True
    bam_mask: str = "backward"
    bam_multiplies: bool = True
    mlp_depth: int | None = None
    mlp_width: int | None = None
    mlp_bias: bool = True
    mlp_activation: str = "relu"
    mlp_residual_first: bool = True
    mlp_residual: bool = True
    sharing: str = "shared"
    shared_parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """From a mapping that may hold other settings too."""
        return cls(**{key: settings[key] for key in DESIGN if key in settings})

    def __post_init__(self) -> None:
        for key in ("interval", "window", "hop", "bam_width", "bam_heads"):
            self._keep(key, checks.count(key, getattr(self, key)))
        for key in ("recency_features", "recency_from"):
            self._keep(key, checks.count(key, getattr(self, key), at_least=0))
        for key in ("cache_size", "mlp_depth", "mlp_width"):
            self._keep(key, checks.optional_count(key, getattr(self, key)))
        for key in ("learned_ema", "bam_bias", "bam_multiplies", "mlp_bias", "mlp_residual_first", "mlp_residual"):
            checks.flag(key, getattr(self, key))
        checks.number("threshold_shift", self.threshold_shift)
        checks.number("temperature", self.temperature, above=0)
        checks.number("ema", self.ema, above=0, at_most=0.999999)
        checks.choice("selection", self.selection, RULES)
        checks.choice("scorer", self.scorer, ("bam", "mlp"))
        checks.choice("bam_mask", self.bam_mask, ("backward", "forward", "none"))
        checks.choice("mlp_activation", self.mlp_activation, ACTIVATIONS)
        checks.choice("sharing", self.sharing, ("shared", "per_layer", "per_head"))
        self._keep("shared_parts", tuple(checks.choice("shared_parts", part, PARTS) for part in self.shared_parts))
        self._check_together()

    @property
    def frequencies(self) -> int:
        return self.window // 2 + 1

    @property
    def features(self) -> int:
        """The scorer's inputs for each token."""
        return self.recency_features + self.frequencies

    @property
    def depth(self) -> int:
        return self.mlp_depth or (1 if self.scorer == "bam" else 2)

    def _keep(self, key: str, value: Any) -> None:
        object.__setattr__(self, key, value)

    def _check_together(self) -> None:
        if self.interval % self.hop:
            nearest = max(round(self.interval / self.hop), 1) * self.hop
            raise SettingError("interval", f"{self.interval} is no multiple of the hop, {self.hop}. Give {nearest}.")
        if self.hop > self.window:
            raise SettingError("hop", f"{self.hop} would skip queries. Give at most the window, {self.window}.")
        if self.recency_features % 2:
            raise SettingError("recency_features", "they are pairs of a sine and a cosine. Give an even number.")
        if self.selection == "top_k" and self.cache_size is None:
            raise SettingError("cache_size", "top_k keeps a fixed number of tokens. Give that number.")
        if self.bam_width % self.bam_heads:
            raise SettingError("bam_heads", f"{self.bam_heads} does not divide bam_width. Give a number that does.")
        if self.depth > 1 and self.mlp_residual_first and self.mlp_width not in (None, self.features):
            raise SettingError(
                "mlp_width", f"the first residual needs {self.features}. Give that, or mlp_residual_first: false."
            )


DESIGN = tuple(field.name for field in fields(Design))
# These can change under the same parameters.
OPERATION = ("interval", "cache_size", "selection", "threshold_shift", "temperature")
ARCHITECTURE = tuple(key for key in DESIGN if key not in OPERATION)
