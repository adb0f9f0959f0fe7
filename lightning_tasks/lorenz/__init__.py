"""Neural surrogates of dynamical systems such as Lorenz-96, and data assimilation with them."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.datamodules.lorenz.dynamics import Ensemble as Ensemble
    from lightning_tasks.lorenz.assimilation.problem import Problem as Problem
    from lightning_tasks.lorenz.task import LorenzTask as LorenzTask

__all__, __getattr__, __dir__ = lazy_exports(__name__)
