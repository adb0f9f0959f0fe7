"""``export``: a network in a form that runs without this package."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors.torch import save

from lightning_tasks import __version__
from lightning_tasks.api.lightning_context import quiet_lightning
from lightning_tasks.api.loaded_model import load_model, sources_for
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError, RunFailed
from lightning_tasks.core.extras import require_extra
from lightning_tasks.core.files import PathLike, absolute, atomic_write, make_parent, reporting_write_errors, write_text
from lightning_tasks.runtime.hooks import Exportable, is_default, task_hooks
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.storage.checkpoint_format import Weights

_SIGNATURE = "exported_by"
_NEEDS_A_FILE = "--out: give a file that ends in .safetensors, .pt2, .onnx. For KataGo's engine, see go export."


def export(source: PathLike, out: PathLike, weights: Weights = "auto") -> Path:
    """Write a run's network, and beside it a .json file with its inputs, outputs, class names or scaling.

    Args:
        source: A checkpoint, or a run folder for its best checkpoint, else its last.
        out: A .safetensors file for the bare weights, .pt2 for ``torch.export.load``, or .onnx. For a timm model
            also a folder, which timm opens.
        weights: live, averaged, or auto for those that the run validated.
    """
    return export_from(*sources_for(source, None), weights, os.fspath(out))


def export_from(sources: ConfigSources, source: str | None, weights: Weights, out: str | None) -> Path:
    """The same for weights that are found as ``validate`` finds them."""
    path = None if out is None else _checked_target(out)
    with quiet_lightning():
        loaded = load_model(sources, source, weights)
        task = loaded.task.float().eval()
        if is_default(task_hooks(task).exportable):
            raise InputError(f"model: {type(task).__name__} has nothing to export. Use its checkpoint's state_dict.")
        path = path or loaded.folder / "exports" / "model.safetensors"
        exportable = task_hooks(task).exportable()
        description = _description(exportable, type(task).__name__, loaded.weights)
        if _is_folder(path):
            return _write_folder(exportable, path, description)
        _refuse_other_export(path, description)
        make_parent(path)
        with reporting_write_errors(path):
            with atomic_write(path) as file:
                _WRITERS[path.suffix.lower()](exportable, file)
            write_text(path.with_suffix(".json"), description)
        echo(f"Wrote {display_path(path)} and {display_path(path.with_suffix('.json'))}")
    return path


def _checked_target(out: str) -> Path:
    path = absolute(out)
    if _is_folder(path):
        return path
    if path.suffix.lower() not in _WRITERS:
        raise InputError(_NEEDS_A_FILE)
    if path.suffix.lower() == ".onnx":
        require_extra("onnx", "--out: an ONNX file")
    if (beside := path.with_suffix(".json")).exists():
        with suppress(OSError, ValueError, TypeError):
            if _SIGNATURE in json.loads(beside.read_bytes()):
                return path
        raise InputError(f"--out: the export's description would overwrite {display_path(beside)}. Give another name.")
    return path


def _is_folder(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def _write_folder(exportable: Exportable, folder: Path, description: str) -> Path:
    if exportable.folder_config is None:
        raise InputError(_NEEDS_A_FILE)
    config, weights, own = exportable.folder_config(), folder / "model.safetensors", folder / "model.json"
    if not own.exists() and (found := [path for path in (weights, folder / "config.json") if path.exists()]):
        raise InputError(f"--out: would overwrite {display_path(found[0])}, which is no export of ours. Give another.")
    _refuse_other_export(_checked_target(str(weights)), description)
    make_parent(weights)
    with reporting_write_errors(folder):
        write_text(own, description)
        with atomic_write(weights) as file:
            _write_safetensors(exportable, file)
        write_text(folder / "config.json", json.dumps(config, indent=2, ensure_ascii=False) + "\n")
    echo(f"Wrote {display_path(folder)}, which timm.create_model opens as local-dir:{display_path(folder)}")
    return folder


def _refuse_other_export(path: Path, description: str) -> None:
    """Exports of one name share their description."""
    beside = path.with_suffix(".json")
    for other in (path.with_suffix(suffix) for suffix in _WRITERS if suffix != path.suffix.lower()):
        if other.exists() and beside.exists() and beside.read_bytes() != description.encode(errors="backslashreplace"):
            raise InputError(
                f"--out: {display_path(beside)} describes {display_path(other)}, another network. Give another name."
            )


def _description(exportable: Exportable, task: str, weights: str) -> str:
    inputs = {
        name: [exportable.axes(name).get(axis, size) for axis, size in enumerate(example.shape)]
        for name, example in exportable.inputs.items()
    }
    head = {_SIGNATURE: f"lightning-tasks {__version__}", "task": task, "weights": weights, "inputs": inputs}
    description = head | {"outputs": exportable.outputs} | exportable.description
    return json.dumps(description, indent=2, ensure_ascii=False) + "\n"


def _write_safetensors(exportable: Exportable, file: BinaryIO) -> None:
    # The format takes neither other strides nor tensors that share their memory.
    layout = torch.contiguous_format
    file.write(save({name: value.detach().clone(memory_format=layout) for name, value in exportable.weights.items()}))


def _write_program(exportable: Exportable, file: BinaryIO) -> None:
    with _tracing():
        program = _traced(exportable)
    torch.export.save(program, file)


def _write_onnx(exportable: Exportable, file: BinaryIO) -> None:
    names: dict[str, Any] = {"input_names": list(exportable.inputs), "output_names": list(exportable.outputs)}
    with _tracing():
        program: Any = torch.onnx.export(_traced(exportable), verbose=False, **names)
        inputs = program.model.graph.inputs
        program.rename_axes({v.shape[axis]: name for v in inputs for axis, name in exportable.axes(v.name).items()})
    file.write(program.model_proto.SerializeToString())


def _traced(exportable: Exportable) -> torch.export.ExportedProgram:
    shapes = tuple(dict.fromkeys(exportable.axes(name), torch.export.Dim.DYNAMIC) for name in exportable.inputs)
    return torch.export.export(exportable.module.eval(), tuple(exportable.inputs.values()), dynamic_shapes=shapes)


@contextmanager
def _tracing() -> Iterator[None]:
    """The exporters talk about their own insides, and fail in many ways on a network that they cannot follow."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise RunFailed(f"torch cannot trace this network ({reason}). Export it as .safetensors instead.") from error
    finally:
        logging.disable(logging.NOTSET)


_WRITERS: dict[str, Callable[[Exportable, BinaryIO], None]] = {
    ".safetensors": _write_safetensors,
    ".pt2": _write_program,
    ".onnx": _write_onnx,
}
