"""The workloads' LightningDataModules."""

from typing import TYPE_CHECKING

from lightning_tasks.core.lazy import lazy_exports

if TYPE_CHECKING:
    from lightning_tasks.datamodules.go.config import GoDataConfig as GoDataConfig
    from lightning_tasks.datamodules.go.module import GoDataModule as GoDataModule
    from lightning_tasks.datamodules.handwriting.config import HandwritingDataConfig as HandwritingDataConfig
    from lightning_tasks.datamodules.handwriting.module import HandwritingDataModule as HandwritingDataModule
    from lightning_tasks.datamodules.lorenz.config import LorenzDataConfig as LorenzDataConfig
    from lightning_tasks.datamodules.lorenz.config import ObservedLorenzDataConfig as ObservedLorenzDataConfig
    from lightning_tasks.datamodules.lorenz.module import LorenzDataModule as LorenzDataModule
    from lightning_tasks.datamodules.lorenz.observed_module import ObservedLorenzDataModule as ObservedLorenzDataModule
    from lightning_tasks.datamodules.memory.config import MemoryDataConfig as MemoryDataConfig
    from lightning_tasks.datamodules.memory.module import MemoryDataModule as MemoryDataModule
    from lightning_tasks.datamodules.vision.config import VisionDataConfig as VisionDataConfig
    from lightning_tasks.datamodules.vision.module import VisionDataModule as VisionDataModule

__all__, __getattr__, __dir__ = lazy_exports(__name__)
