"""Learned eviction policies that decide which keys and values a language model keeps, and their baselines."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.datamodules.memory.prompts import Prompt as Prompt
    from lightning_tasks.datamodules.memory.prompts import Scoring as Scoring
    from lightning_tasks.memory.cache.attention import evicting as evicting
    from lightning_tasks.memory.cache.baselines import H2O as H2O
    from lightning_tasks.memory.cache.baselines import L2 as L2
    from lightning_tasks.memory.cache.baselines import ExpectedAttention as ExpectedAttention
    from lightning_tasks.memory.cache.baselines import FullCache as FullCache
    from lightning_tasks.memory.cache.baselines import KeyDiff as KeyDiff
    from lightning_tasks.memory.cache.baselines import Recency as Recency
    from lightning_tasks.memory.cache.baselines import SnapKV as SnapKV
    from lightning_tasks.memory.config import Design as Design
    from lightning_tasks.memory.demo import DEMO_MODEL as DEMO_MODEL
    from lightning_tasks.memory.distilled.policy import DistilledPolicy as DistilledPolicy
    from lightning_tasks.memory.distilled.task import DistilledMemoryTask as DistilledMemoryTask
    from lightning_tasks.memory.evolved.policy import MemoryPolicy as MemoryPolicy
    from lightning_tasks.memory.evolved.task import MemoryTask as MemoryTask

__all__, __getattr__, __dir__ = lazy_exports(__name__)
