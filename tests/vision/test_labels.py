"""Which output a label means, and which labels are none."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pytest
import timm
import torch
from pyarrow import parquet
from safetensors.torch import save_file

import lightning_tasks as lt
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.runtime.hooks import connect
from tests.vision.support import grey_png, write_idx, write_tar
from tests.vision.test_formats import trained_on, write_flat

NAMES = [
    "tench",
    "goldfish",
    "shark",
    "hammerhead",
    "ray",
    "stingray",
    "cock",
    "hen",
    "ostrich",
    "brambling",
    "goldfinch",
    "finch",
]


def write_numbered(path, labels=range(12), names=None):
    """Each image's grey level is its label."""
    if path.endswith(".tar"):
        write_tar(path, [own for n in labels for own in ((f"{n}.png", grey_png(n)), (f"{n}.cls", b"%d" % n))])
        return
    about = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
    columns = {"image": [{"bytes": grey_png(abs(int(n))), "path": None} for n in labels], "label": list(labels)}
    parquet.write_table(pyarrow.table(columns, metadata={"huggingface": json.dumps(about)} if names else None), path)


def timm_folder(**config):
    network = timm.create_model("test_resnet", num_classes=12, **config.get("model_args", {}))
    Path("trained").mkdir()
    save_file(network.state_dict(), "trained/model.safetensors")
    prepared = {"input_size": [3, 16, 16], "crop_pct": 1.0, "mean": [0.5] * 3, "std": [0.5] * 3, "num_classes": 12}
    config = {"architecture": "test_resnet", "num_classes": 12, "pretrained_cfg": prepared} | config
    Path("trained/config.json").write_text(json.dumps(config))
    return lt.VisionTask("local-dir:trained", pretrained=True)


def outputs_of(task, stage="validate", **settings):
    """From each image's grey level to the output that it is scored against."""
    data = VisionDataModule(batch_size=1, **settings)
    connect(task, data, stage)
    loader = data.train_dataloader() if stage == "fit" else data.val_dataloader()
    return {int(images[0, 0, 0, 0]): int(labels) for images, labels in loader}


@pytest.mark.parametrize("config", [{}, {"label_names": NAMES}, {"label_names": dict(enumerate(NAMES))}])
@pytest.mark.parametrize(("path", "names"), [("a.tar", None), ("a.parquet", None), ("a.parquet", NAMES)])
def test_label_k_is_output_k_of_a_trained_head(config, path, names):
    write_numbered(path, names=names)
    task = timm_folder(**config)
    assert outputs_of(task, val_path=path) == {n: n for n in range(12)}
    assert task.classes == (NAMES if config or names else [*map(str, range(12))])

    task = lt.VisionTask("local-dir:trained", pretrained=True)
    head = task.network.fc.weight.clone()
    assert outputs_of(task, "fit", path=path, val_fraction=0) == {n: n for n in range(12)}
    assert torch.equal(task.network.fc.weight, head)


def test_classes_that_no_image_has_shift_no_label():
    write_numbered("a.parquet", [2, 11], NAMES), write_numbered("a.tar", [2, 11])
    assert outputs_of(timm_folder(), val_path="a.parquet") == {2: 2, 11: 11}
    with pytest.raises(lt.InputError, match=r"--data\.num_classes 12"):
        outputs_of(lt.VisionTask("local-dir:trained", pretrained=True), val_path="a.tar")
    task = lt.VisionTask("local-dir:trained", pretrained=True)
    assert outputs_of(task, val_path="a.tar", num_classes=12) == {2: 2, 11: 11}


def test_numbers_are_refused_for_a_model_whose_names_were_only_sorted():
    write_numbered("a.tar", [0, 1])
    with pytest.raises(lt.InputError, match=r"has the class 0.*data\.class_names"):
        outputs_of(lt.VisionTask("small16", classes=["cat", "dog"], spec={"numbered_classes": False}), val_path="a.tar")


def test_a_resumed_run_keeps_the_classes_of_its_checkpoint():
    write_numbered("a.parquet", [0, 1, 2], NAMES)
    task, data = lt.VisionTask("small16"), VisionDataModule("a.parquet", batch_size=1, val_fraction=0, image_size=8)
    connect(task, data, "fit")
    task.load_training_state({}, {"spec": task.spec.changed(classes=sorted(NAMES[:3]), num_classes=3).plain()})
    data.data_spec("fit", task.data_requirements())
    assert task.network[-1].out_features == 3
    assert {int(images[0, 0, 0, 0]): int(labels) for images, labels in data.train_dataloader()} == {0: 2, 1: 0, 2: 1}


def test_a_timm_export_keeps_the_arguments_of_its_source():
    exportable = timm_folder(model_args={"output_stride": 8, "global_pool": "max"}).exportable()
    assert json.loads(exportable.as_folder()[1]["config.json"])["model_args"] == {
        "output_stride": 8,
        "global_pool": "max",
    }
    rebuilt = lt.VisionTask(exportable.description["model"], network_args=exportable.description["network_args"])
    assert rebuilt.network.global_pool.pool_type == "max"


@pytest.mark.parametrize("mark", ["NA", "NaN", "#N/A", "#REF!", "-1", "-1.0"])
def test_a_mark_for_a_missing_label_is_no_class_unless_it_is_listed(mark):
    write_flat("set", "abc"), Path("set/labels.csv").write_text(f"id,label\na,x\nb,y\nc,{mark}")
    with pytest.raises(lt.InputError, match="1 of its images have no label"):
        trained_on("set")
    name = mark.removesuffix(".0")
    assert trained_on("set", class_names=["x", "y", name]) == {"a": "x", "b": "y", "c": name}


def test_measurements_are_no_classes_and_grades_are():
    write_flat("set"), write_numbered("floats.parquet", [n + 0.25 for n in range(30)])
    rows = zip("abcdef", [0, 0.5, 1, 0, 0.5, 1], strict=True)
    Path("set/labels.csv").write_text("id,label" + "".join(f"\n{name},{grade}" for name, grade in rows))
    assert trained_on("set")["b"] == "0.5"
    with pytest.raises(lt.InputError, match=r"30 different numbers such as 0\.25"):
        trained_on("floats.parquet")


def test_only_a_sets_own_classes_file_names_its_numbers():
    write_numbered("sets/mine/train-0.tar", [0, 1]), write_numbered("sets/mine/train-1.tar", [1])
    write_numbered("sets/train/0.tar", [0, 1]), Path("sets/classes.txt").write_text("zebra\nlion")
    assert VisionDataModule("sets/mine").classes == ["0", "1"]
    assert VisionDataModule("sets/train").classes == ["zebra", "lion"]


def test_a_heading_in_the_classes_file_shifts_no_name():
    write_idx("set/train-images-idx3-ubyte", np.arange(8).reshape(2, 2, 2))
    write_idx("set/train-labels-idx1-ubyte", np.arange(2)), Path("set/classes.txt").write_text("name\ncat\ndog")
    with pytest.raises(lt.InputError, match="If name is a heading"):
        VisionDataModule("set").data_spec("fit")
    assert VisionDataModule("set", num_classes=3).classes == ["name", "cat", "dog"]


def test_webdatasets_samples_are_neighbours_whose_fields_have_names():
    fields = [{f"{n % 2}.input.png": grey_png(97 + n), f"{n % 2}.output.cls": b"%d" % n} for n in range(4)]
    write_tar("a.tar", [own for sample in fields for own in sample.items()])
    assert trained_on("a.tar") == {"a": "0", "b": "1", "c": "2", "d": "3"}

    write_tar(
        "b.tar", {"s.input.png": grey_png(97), "s.mask.png": grey_png(98), "s.x.cls": b"3", "s.y.cls": b"4"}.items()
    )
    with pytest.raises(lt.InputError, match=r"label_column: .* x\.cls and y\.cls"):
        trained_on("b.tar")
    with pytest.raises(lt.InputError, match=r"id_column: .* input\.png and mask\.png"):
        trained_on("b.tar", label_column="y.cls")
    assert trained_on("b.tar", label_column="y.cls", id_column="input.png") == {"a": "4"}


@pytest.mark.parametrize("cell", [lambda path: {"bytes": None, "path": path}, str], ids=["struct", "text"])
def test_parquet_that_holds_paths(cell):
    write_flat("set/images", "ab")
    images = [cell("images/a.png"), cell(str(Path("set/images/b.png").absolute()))]
    parquet.write_table(pyarrow.table({"image": images, "label": ["x", "y"]}), "set/train.parquet")
    assert trained_on("set") == {"a": "x", "b": "y"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("id,label\na,0\nb,0\nc,1", None),
        ("number,name\n0,x\n1,y", None),
        ("id,label\na,x\nb,y\nc,y", "other classes than their folders"),
        ("id,label\na,y\nb,y\nc,x", "other classes than their folders"),
        ("id,label,patient\na,x,1\nb,x,1\nc,y,2", "has the groups patient"),
    ],
)
def test_a_table_beside_class_folders_must_not_say_more_than_they_do(text, problem):
    write_flat("set/x", "ab"), write_flat("set/y", "c"), Path("set/labels.csv").write_text(text)
    assert trained_on("set", strict_layout=problem is None) == {"a": "x", "b": "x", "c": "y"}
    if problem:
        with pytest.raises(lt.InputError, match=rf"{problem}.*data\.labels_path"):
            trained_on("set")


def test_several_labels_choose_the_best_checkpoint_by_their_mean_precision():
    write_flat("set", "ab"), Path("set/labels.csv").write_text("id,tags\na,x|y\nb,y")
    task = lt.VisionTask("small16")
    assert task.better_monitor() is None
    connect(task, VisionDataModule("set", val_fraction=0, image_size=8), "fit")
    assert task.better_monitor() == ("val/map", "max")
