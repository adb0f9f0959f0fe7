"""Training tricks for any LightningModule. They cooperate in whatever order they are listed."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.callbacks.adaptive_weight_decay import AdaptiveWeightDecay as AdaptiveWeightDecay
    from lightning_tasks.callbacks.averaging import load_averaged_weights as load_averaged_weights
    from lightning_tasks.callbacks.averaging import recompute_batch_norm as recompute_batch_norm
    from lightning_tasks.callbacks.batch_renorm_schedule import BatchRenormSchedule as BatchRenormSchedule
    from lightning_tasks.callbacks.ema import EMA as EMA
    from lightning_tasks.callbacks.lookahead import Lookahead as Lookahead
    from lightning_tasks.callbacks.renorm_layers import BatchRenorm as BatchRenorm
    from lightning_tasks.callbacks.renorm_layers import convert_batch_norm as convert_batch_norm
    from lightning_tasks.callbacks.staged_lr import StagedLR as StagedLR
    from lightning_tasks.callbacks.stages import Stages as Stages
    from lightning_tasks.callbacks.swa_snapshots import SWASnapshots as SWASnapshots
    from lightning_tasks.runtime.safe_checkpoint import SafeCheckpoint as SafeCheckpoint

__all__, __getattr__, __dir__ = lazy_exports(__name__)
