"""KataGo's Go network: the model family, its losses and its training recipe."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.go.katago.callbacks import KataGoExports as KataGoExports
    from lightning_tasks.go.katago.callbacks import KataGoFolder as KataGoFolder
    from lightning_tasks.go.task import GoTask as GoTask

__all__, __getattr__, __dir__ = lazy_exports(__name__)
