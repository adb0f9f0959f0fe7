"""Our checkpoint format: reading and writing a file safely, our entry in it, and the sets of weights that it holds."""

import os
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_tasks.core import checks
from lightning_tasks.core.config import Weights as Weights
from lightning_tasks.core.console import display_path, warn
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.file_kinds import kind_of
from lightning_tasks.core.files import atomic_write
from lightning_tasks.core.privacy import with_home, without_home
from lightning_tasks.storage.migrations import ENTRY, FORMAT_VERSION, upgrade
from lightning_tasks.storage.provenance_file import invocations
from lightning_tasks.storage.pruned_names import named_like

_BEFORE_TORCH_1_6 = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


class DamagedCheckpoint(InputError):
    """The file is cut short or its bytes have changed."""


class UnsafeCheckpoint(InputError):
    """The file is whole, but loading it could run code."""

    path: Path


def our_entry(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the dict that this package keeps in a Lightning checkpoint, made if it is not there yet."""
    entry: dict[str, Any] = checkpoint.setdefault(ENTRY, {"format_version": FORMAT_VERSION})
    return entry


def checkpoint_at(path: Path) -> Path:
    """Return a run folder's best checkpoint, else its last. Any other path is returned as it is."""
    return next(filter(Path.is_file, (path / "checkpoints" / name for name in ("best.ckpt", "last.ckpt"))), path)


def read_checkpoint(path: Path, allow: Sequence[Any] = ()) -> dict[str, Any]:
    """Load a checkpoint onto the CPU without running any code from it.

    Args:
        path: A file written by ``torch.save``.
        allow: Harmless globals to accept besides torch's own, as for ``torch.serialization.safe_globals``.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such checkpoint file. Check the path.")
    _verify_checksums(path)
    try:
        with torch.serialization.safe_globals(list(allow)):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise InputError(
                f"{path}: has the format from before PyTorch 1.6, which this torch does not load safely. "
                "If you trust it, load it with weights_only=False and save it again."
            ) from error
        refusal = UnsafeCheckpoint(
            f"{path}: holds Python objects other than tensors and plain values, which are never loaded because they "
            "can run code. If it is an original trainer's checkpoint, give it as --model.init_from; "
            "otherwise save it again with plain values."
        )
        refusal.path = path
        raise refusal from error
    except (RuntimeError, EOFError, ValueError, KeyError) as error:
        raise DamagedCheckpoint(f"{path}: not a PyTorch checkpoint. Give a .ckpt file.") from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path}: holds a {type(checkpoint).__name__}, not a checkpoint. Give a .ckpt file.")
    version = checkpoint.get(ENTRY, {}).get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: has checkpoint format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-tasks."
        )
    make_usable(checkpoint, path)
    return checkpoint


class _Placeholder:
    """Is built in place of an object in a file, whose own class is never imported."""

    def __new__(cls, *_: Any) -> Self:
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None:
        """Drop the object's state."""


def read_without_arguments(path: Path) -> dict[str, Any]:
    """Safely read a checkpoint without its hyperparameters. The result is empty if it has objects elsewhere too."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with suppress(pickle.UnpicklingError), torch.serialization.safe_globals([(_Placeholder, name) for name in names]):
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        checkpoint = {
            key: part for key, part in loaded.items() if not key.endswith(("hyper_parameters", "hparams_type"))
        }
        if not any(leaf is _Placeholder or isinstance(leaf, _Placeholder) for leaf in tree_leaves(checkpoint)):
            return checkpoint
    return {}


def make_usable(checkpoint: dict[str, Any], path: Path | None = None) -> None:
    """Upgrade a checkpoint that was just loaded, in place, and put the home folder back into its paths.

    That is the home folder of whoever trained it if it lies in its run's folder, and otherwise the user's own.
    """
    upgrade(checkpoint)
    records = [] if path is None else invocations(path.absolute().parent.parent)
    home = [{}, *records][-1].get("home", str(Path.home()))
    checkpoint.update(with_home(_parts_with_our_paths(checkpoint), home))


def hiding_home(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy to write, in which our paths do not give away the user's name."""
    hidden: dict[str, Any] = checkpoint | without_home(_parts_with_our_paths(checkpoint))
    return hidden


def _parts_with_our_paths(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return the parts that we wrote. Lightning may hand a user's module its own state back without us."""
    keys = [ENTRY]
    if "task" in checkpoint.get(ENTRY, {}):
        keys += [key for key in checkpoint if key.endswith(("hyper_parameters", "DataModule"))]
    return {key: checkpoint[key] for key in keys if key in checkpoint}


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Replace ``path`` atomically. On failure the old file is untouched and RunFailed gives the reason."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            torch.save(hiding_home(checkpoint), file)
    except (OSError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError that follows the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise RunFailed(
            f"{path}: cannot be written ({cause.strerror or cause}). The earlier checkpoints are whole: "
            "free some space or make the folder writable, then run the same command again."
        ) from error


def warn_if_unsafe(path: Path) -> None:
    """Warn if a run's first checkpoint cannot be loaded safely, long before it is needed."""
    if classes := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        warn(
            f"{display_path(path)} holds {', '.join(sorted(classes))}, so it cannot be loaded safely to resume. "
            "Keep the state of your module, DataModule and callbacks to tensors and plain values."
        )


def plain_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters that load safely: paths as text, NumPy's values as Python's, and no objects."""
    plain = {}
    for name, value in arguments.items():
        with suppress(TypeError):
            plain[name] = _plain(value)
    return plain


def loads_safely(value: Any) -> bool:
    """Whether a value consists of tensors and plain values alone."""
    if type(value) in (dict, list, tuple):
        return all(map(loads_safely, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str, Tensor)


def _plain(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, Tensor | torch.dtype):
        return value
    if isinstance(value, Mapping):
        return {_plain(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain, value))
    return value.tolist() if hasattr(value, "tolist") else os.fspath(value)


def _verify_checksums(path: Path) -> None:
    # torch.load does not, so a flipped byte in a tensor would otherwise be trained on.
    try:
        with zipfile.ZipFile(path) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())
            whole = not has_checksums or archive.testzip() is None
    except PermissionError as error:
        raise InputError(f"{path}: cannot be read. Check its permissions.") from error
    except zipfile.BadZipFile:
        with path.open("rb") as file:
            whole = file.read(len(_BEFORE_TORCH_1_6)) == _BEFORE_TORCH_1_6  # a format without checksums
    except (OSError, EOFError, ValueError, RuntimeError):
        whole = False
    if not whole:
        with path.open("rb") as file:
            if (kind := kind_of(file.read(4096))) not in (None, "ZIP"):
                raise DamagedCheckpoint(f"{path}: is in the {kind} format, and not a checkpoint. Give a .ckpt file.")
        raise DamagedCheckpoint(f"{path}: cut short, damaged or not a checkpoint. Copy it again, or use another one.")


def chosen_weights(checkpoint: dict[str, Any], weights: Weights, path: Path) -> tuple[dict[str, Tensor], str]:
    """Return a full state dict from a Lightning checkpoint, and which it is: live, slow or averaged.

    ``auto`` means the weights that the run validated.
    """
    checks.choice("weights", weights, ("auto", "live", "averaged"))
    if "state_dict" not in checkpoint:
        raise InputError(
            f"{path}: not a Lightning checkpoint. Give an original trainer's checkpoint as --model.init_from, "
            "together with its workload's --config."
        )
    entry = checkpoint.get(ENTRY, {})
    name = entry.get("validated_weights", "live") if weights == "auto" else weights
    if name == "live":
        return dict(checkpoint["state_dict"]), name
    holder = entry.get("weight_holders", {}).get(name)
    if holder is None:
        raise InputError(f"{path}: holds no averaged weights, as none had been taken yet. Use --weights live.")
    return checkpoint["state_dict"] | named_like(
        checkpoint["callbacks"][holder]["weights"], checkpoint["state_dict"]
    ), name
