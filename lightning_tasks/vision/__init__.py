"""Image classification: timm's models with sota_imagenet's recipe."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.vision.task import VisionTask as VisionTask

__all__, __getattr__, __dir__ = lazy_exports(__name__)
