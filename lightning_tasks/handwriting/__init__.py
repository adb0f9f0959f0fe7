"""A transformer that turns text into pen strokes, and the pages that it writes."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.handwriting.drawing import Page as Page
    from lightning_tasks.handwriting.task import HandwritingTask as HandwritingTask

__all__, __getattr__, __dir__ = lazy_exports(__name__)
