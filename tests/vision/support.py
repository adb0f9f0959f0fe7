"""Image folders and short runs."""

import io
import json
import shutil
import struct
import tarfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from benchmarks.short_runs.inputs import write_pictures
from tests.support import DATA, as_options

VALUES = json.loads((DATA / "vision/values.json").read_text())
TENSORS = load_file(DATA / "vision/tensors.safetensors")
ODD = DATA / "vision/odd-images"


def folder_run(path, *more, stages="[{epochs: 2, lr: 0.05}]"):
    """The arguments of a short run on a folder, after the command's name."""
    settings = {"model.network_args": "{width: 4}", "model.bn_momentum": 0.5, "stages": stages}
    settings |= {"data.path": path, "data.batch_size": 4, "data.image_size": 8}
    return ["--config=vision.yaml", *as_options(settings), *map(str, more)]


def reference_network() -> nn.Module:
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=4), nn.ReLU(), nn.Conv2d(8, 8, 1)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 7)),
    )
    network.load_state_dict(tensors_below("run.init."))
    return network


def tensors_below(prefix):
    return {name.removeprefix(prefix): value for name, value in TENSORS.items() if name.startswith(prefix)}


def reference_loader(prefix=""):
    batches = list(zip(TENSORS[f"run.{prefix}x"], TENSORS[f"run.{prefix}y"], strict=True))
    return torch.utils.data.DataLoader(batches, batch_size=None)


def _varint(number):
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7) if number >= 0x80 else bytes([number])


def _field(number, payload):
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def example(data, label, name="", packed=True):
    """A serialised tf.train.Example."""
    number = _field(1, _varint(label)) if packed else b"\x08" + _varint(label)
    features = {
        "image/class/label": _field(3, number),
        "image/width_ratio": _field(2, _field(1, struct.pack("<f", 1.5))),
        "image/encoded": _field(1, _field(1, data)),
        "image/filename": _field(1, _field(1, name.encode())),
    }
    return _field(1, b"".join(_field(1, _field(1, key.encode()) + _field(2, value)) for key, value in features.items()))


def write_shard(path, examples):
    """Framed by TensorBoard's writer, whose event files are TFRecords. Returns the lines of DALI's index."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    path.parent.mkdir(parents=True, exist_ok=True)
    lines = []
    with path.open("wb") as file:
        for each in examples:
            start = file.tell()
            RecordWriter(file).write(each)
            lines.append(f"{start} {file.tell() - start}\n")
    return "".join(lines)


def write_idx(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    header = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    Path(path).write_bytes(header + array.astype(np.uint8).tobytes())


def labelled_files(root):
    """(class, name, bytes) of a tree of class folders."""
    return [(path.parent.name, path.name, path.read_bytes()) for path in sorted(Path(root).glob("*/*"))]


def write_kaggle(root, files, header="id,label"):
    """Ids without their ending, and a test split without labels."""
    for folder in ("train_images", "test_images"):
        Path(root, folder).mkdir(parents=True)
    for _, name, data in files:
        Path(root, "train_images", name).write_bytes(data)
    Path(root, "test_images", files[0][1]).write_bytes(files[-1][2])
    Path(root, "train.csv").write_text("\n".join([header, *(f"{Path(name).stem},{label}" for label, name, _ in files)]))
    Path(root, "test.csv").write_text(f"id\n{Path(files[0][1]).stem}")
    Path(root, "sample_submission.csv").write_text(f"id,label\n{Path(files[0][1]).stem},x")
    return Path(root)


def write_parquet(path, files, group=4, labelled=True):
    """As Hugging Face's datasets does, with the classes in an order of their own."""
    import pyarrow
    from pyarrow import parquet

    names = sorted({label for label, _, _ in files}, reverse=True)
    table = pyarrow.table(
        {
            "image": [{"bytes": data, "path": name} for _, name, data in files],
            "label": [names.index(label) if labelled else -1 for label, _, _ in files],
        }
    )
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(table, path, row_group_size=group)


def write_tar(path, members):
    """``members`` are pairs of a name and its bytes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            about = tarfile.TarInfo(name)
            about.size = len(content)
            archive.addfile(about, io.BytesIO(content))


def grey_png(level):
    Image.new("L", (4, 4), level).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_tar_shards(root, files, shards=2, split="train"):
    names = sorted({label for label, _, _ in files})
    Path(root).mkdir(exist_ok=True)
    Path(root, "classes.txt").write_text("\n".join(names))
    for shard in range(shards):
        samples = [
            {name: data, f"{Path(name).stem}.cls": b"%d" % names.index(label)}
            for label, name, data in files[shard::shards]
        ]
        write_tar(Path(root, f"{split}-{shard:03}.tar"), [field for sample in samples for field in sample.items()])


def write_every_format(per_class=6):
    """The same images and labels. Their names do not tell their classes."""
    files = [
        (label, f"{n * 7 % 1000:03}.png", data)
        for n, (label, _, data) in enumerate(labelled_files(write_pictures("first", per_class)))
    ]
    for label, name, data in files:
        Path("folders", label).mkdir(parents=True, exist_ok=True)
        Path("folders", label, name).write_bytes(data)
    write_kaggle("kaggle", files), write_tar_shards("tar", files)
    write_parquet("hub/data/train-00000-of-00001.parquet", files)
    write_parquet("hub/data/test-00000-of-00001.parquet", files[:2], labelled=False)
    shutil.make_archive("folders", "zip", ".", "folders"), shutil.make_archive("kaggle", "zip", "kaggle")
    return ["folders", "kaggle", "hub", "tar", "folders.zip", "kaggle.zip"]
