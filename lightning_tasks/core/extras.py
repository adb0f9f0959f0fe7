"""Optional dependencies, and the line that says how to install them."""

from importlib.util import find_spec

from lightning_tasks.core.errors import InputError

_PACKAGES = {
    "vision": ("timm", "torchvision", "simplejpeg", "google_crc32c", "tfrecord"),
    "memory": ("transformers",),
    "chinese": ("jieba",),
    "japanese": ("fugashi",),
    "netcdf": ("xarray", "netCDF4", "zarr"),
    "onnx": ("onnx", "onnxscript"),
    "parquet": ("pyarrow",),
    "wandb": ("wandb",),
}


class MissingExtra(InputError, ImportError):
    """An extra is not installed. Exit status 2."""


def require_extra(extra: str, needed_by: str) -> None:
    """Check for an extra's packages without paying for their import."""
    if missing := [name for name in _PACKAGES[extra] if find_spec(name) is None]:
        raise MissingExtra(
            f"{needed_by} needs {', '.join(missing)}. In a clone of lightning-tasks, run: pip install '.[{extra}]'"
        )
