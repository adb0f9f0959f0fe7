"""``export``: a network in a form that runs without this package."""

import glob
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from lightning.pytorch import LightningModule
from safetensors.torch import save
from torch.fx import GraphModule

from lightning_tasks import __version__
from lightning_tasks.api.lightning_context import quiet_lightning
from lightning_tasks.api.loaded_model import load_model, sources_for
from lightning_tasks.api.loading import LoadedCheckpoint
from lightning_tasks.components.plain_export import exportable_of
from lightning_tasks.core.console import display_path, echo
from lightning_tasks.core.errors import InputError, RunFailed, require_extra
from lightning_tasks.core.files import PathLike, absolute, atomic_write, reporting_write_errors, write_text
from lightning_tasks.core.privacy import without_home
from lightning_tasks.runtime.hooks import Exportable, is_default, task_hooks
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.storage.checkpoint_format import Weights
from lightning_tasks.storage.results import writing_results

_MAX_ONNX_BYTES = 2**31 - 2**24  # protobuf's limit, less room for the graph
_NEEDS_A_FILE = (
    "--out: give a file that ends in .safetensors, .pt2 or .onnx. Other formats have their workload's command."
)


def export(source: PathLike, out: PathLike, weights: Weights = "auto", into: LightningModule | None = None) -> Path:
    """Write a run's network, and beside it a .json file with its inputs, outputs, class names or scaling.

    Args:
        source: A checkpoint, or a run folder for its best checkpoint, else its last.
        out: A .safetensors file for the bare weights, .pt2 for ``torch.export.load``, or .onnx. For a timm model
            also a folder, which timm opens.
        weights: live, averaged, or auto for those that the run validated.
        into: A module of your own, which gets the weights and is exported. A checkpoint is not trusted to import code.
    """
    if into is None:
        return export_from(*sources_for(source, None, "export"), weights, os.fspath(out))
    path = _checked_target(os.fspath(out))
    return _write(into, LoadedCheckpoint.find(source).load_into_given(into, weights), path, in_run=False)


def export_from(sources: ConfigSources, source: str | None, weights: Weights, out: str | None) -> Path:
    """Export the weights that ``validate`` would find for this request."""
    path = None if out is None else _checked_target(out)
    with quiet_lightning():
        loaded = load_model(sources, source, weights)
        return _write(
            loaded.task, loaded.weights, path or loaded.folder / "exports" / "model.safetensors", path is None
        )


def _write(task: LightningModule, weights: str, path: Path, in_run: bool) -> Path:
    hook = task_hooks(task.float().cpu().eval()).exportable
    exportable = exportable_of(task, path.suffix.lower() in (".pt2", ".onnx")) if is_default(hook) else hook()
    if _is_folder(path):
        return _write_folder(exportable, path, type(task).__name__, weights)
    description = _description(exportable, type(task).__name__, weights)
    _refuse_other_export(path, description)
    names = [glob.escape(file.name) for file in (path, path.with_suffix(".json"))]
    with writing_results(path.parent, names, in_run=in_run) as staging, reporting_write_errors(path):
        with atomic_write(staging / path.name) as file:
            _WRITERS[path.suffix.lower()](exportable, file)
        write_text(staging / path.with_suffix(".json").name, description)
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
    return path


def _is_folder(path: Path) -> bool:
    return path.is_dir() or not path.suffix


def _write_folder(exportable: Exportable, folder: Path, task: str, weights: str) -> Path:
    if exportable.as_folder is None:
        raise InputError(_NEEDS_A_FILE)
    exportable, texts = exportable.as_folder()
    texts = {"model.json": _description(exportable, task, weights), **texts}
    _refuse_other_export(folder / "model.safetensors", texts["model.json"])
    with writing_results(folder, ["model.safetensors", *texts]) as staging, reporting_write_errors(folder):
        with atomic_write(staging / "model.safetensors") as file:
            _write_safetensors(exportable, file)
        for name, text in texts.items():
            write_text(staging / name, text)
    echo(f"Wrote {display_path(folder)}, which timm.create_model opens as local-dir:{display_path(folder)}")
    return folder


def _refuse_other_export(path: Path, description: str) -> None:
    """Raise if an export of other weights has this name, as the two would share one description."""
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
    head = {"exported_by": f"lightning-tasks {__version__}", "task": task, "weights": weights, "inputs": inputs}
    description = head | {"outputs": exportable.outputs} | exportable.description
    return json.dumps(without_home(description), indent=2, ensure_ascii=False) + "\n"


def _write_safetensors(exportable: Exportable, file: BinaryIO) -> None:
    # The format takes neither other strides nor tensors that share their memory.
    layout = torch.contiguous_format
    file.write(save({name: value.detach().clone(memory_format=layout) for name, value in exportable.weights.items()}))


def _write_program(exportable: Exportable, file: BinaryIO) -> None:
    with _tracing():
        program = _traced(exportable)
    torch.export.save(program, file)


def _write_onnx(exportable: Exportable, file: BinaryIO) -> None:
    if (size := sum(weight.nbytes for weight in exportable.module.state_dict().values())) >= _MAX_ONNX_BYTES:
        raise InputError(
            f"--out: an ONNX file holds at most 2 GB, and the weights have {size / 1e9:.1f}. Give a .pt2 file."
        )
    names: dict[str, Any] = {"input_names": list(exportable.inputs), "output_names": list(exportable.outputs)}
    with _tracing():
        program: Any = torch.onnx.export(_traced(exportable), verbose=False, **names)
        inputs = program.model.graph.inputs
        program.rename_axes({v.shape[axis]: name for v in inputs for axis, name in exportable.axes(v.name).items()})
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # the exporter's own stack traces
    file.write(program.model_proto.SerializeToString())


def _traced(exportable: Exportable) -> torch.export.ExportedProgram:
    shapes = tuple(dict.fromkeys(exportable.axes(name), torch.export.Dim.DYNAMIC) for name in exportable.inputs)
    examples, free = tuple(exportable.inputs.values()), torch.export.ShapesCollection()
    for example, shape in zip(examples, shapes, strict=True):
        free[example] = shape
    program = torch.export.export(exportable.module.eval(), examples, dynamic_shapes=free)
    for graph in (module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)):
        for node in graph.nodes:
            node.meta.pop("stack_trace", None)  # it has the paths of the source files, and so the user's name
    return program


@contextmanager
def _tracing() -> Iterator[None]:
    """Silence torch's exporters, and turn their many ways of failing on a network into one message."""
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
