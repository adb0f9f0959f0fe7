"""Tables of labels, and the stores that images come in."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lightning_tasks as lt
from benchmarks.short_runs.inputs import write_pictures
from lightning_tasks.cli.main import main
from lightning_tasks.core.console import is_first_process
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.datamodules.vision.formats import parquet
from lightning_tasks.datamodules.vision.labels import read_labels
from lightning_tasks.runtime import ranks
from lightning_tasks.runtime.hooks import connect
from tests.processes import Job, ddp_options
from tests.vision.support import (
    example,
    folder_run,
    grey_png,
    labelled_files,
    write_every_format,
    write_idx,
    write_kaggle,
    write_parquet,
    write_shard,
    write_tar_shards,
)


def write_flat(folder, names="abcdef"):
    """Each image's grey level is its letter's number."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        Image.new("L", (4, 4), ord(name[-1])).save(Path(folder, f"{name}.png"))


def served(path, stage="validate", **settings):
    """From each image's letter to its label or labels."""
    data = VisionDataModule(path, image_size=4, batch_size=1, **settings)
    data.setup(stage)
    found = {}
    for images, targets in {
        "validate": data.val_dataloader,
        "fit": data.train_dataloader,
        "test": data.test_dataloader,
    }[stage]():
        names = [data.classes[n] for n in (targets if targets.dim() == 1 else targets[0].nonzero()[:, 0])]
        found[chr(images[0, 0, 0, 0])] = "+".join(names)
    return found


def trained_on(path, **settings):
    return served(path, "fit", **{"val_fraction": 0} | settings)


@pytest.mark.slow
def test_every_format_gives_the_same_classes_and_figures(command):
    paths = write_every_format()
    command("fit", *folder_run("folders", "--name=a", "--trainer.max_steps=2", "--data.val_fraction=0.4"))
    expected = lt.validate("runs/a")
    for path in paths:
        assert sorted(VisionDataModule(path).classes) == ["blue", "green", "red"]
        found = lt.validate(
            "vision.yaml",
            {"data.path": path, "data.val_fraction": 0.4, "data.image_size": 8, "model.init_from": "runs/a"},
        )
        assert found == pytest.approx(expected, rel=1e-6), path
        rows = lt.predict("runs/a", {"data.path": path}, out="out.csv").read_text().splitlines()
        assert len(rows) - 1 == {"kaggle": 19, "kaggle.zip": 19, "hub": 20}.get(path, 18)


def resume_each(paths):
    parquet.WINDOW_BYTES = 10_000  # two row groups
    for path in paths:
        recipe = ["--data.auto_augment=rand-m9-mstd0.5", "--data.repeats=2", "--data.balanced=true"]
        options = ["fit", *folder_run(path, "--data.batch_size=2", *recipe, *ddp_options(2))]
        assert main([*options, f"--name=whole-{path}", "--trainer.max_steps=4"]) == 0
        for steps in (2, 4):
            assert main([*options, f"--name={path}", f"--trainer.max_steps={steps}"]) == 0
        ranks.largest(0)
        if is_first_process():
            first, second = (
                torch.load(f"runs/{name}/checkpoints/last.ckpt")["state_dict"] for name in (path, f"whole-{path}")
            )
            assert "Resuming" in Path(f"runs/{path}/log.txt").read_text()
            assert all(torch.equal(first[key], second[key]) for key in first), path


@pytest.mark.slow
def test_each_resumes_exactly_on_two_ranks():
    Job(resume_each, write_every_format()[1:5], ranks=2).finish()


def test_a_parquet_epoch_serves_each_image_once_from_a_few_row_groups_at_a_time(monkeypatch):
    write_flat("a/x", "abcdefghijkl"), write_flat("a/y", "mnopqrstuvwx")
    files = labelled_files("a")
    write_parquet("a.parquet", [file for pair in zip(files[:12], files[12:], strict=True) for file in pair], 2)
    monkeypatch.setattr(parquet, "WINDOW_BYTES", 1500)
    monkeypatch.setattr("lightning_tasks.datamodules.vision.formats.folders.CHECKED_FILES", 0)
    data = VisionDataModule("a.parquet", image_size=4, batch_size=1, val_fraction=0)
    loader, opened, open_file = data.train_dataloader(), [], parquet._opened
    monkeypatch.setattr(parquet, "_opened", lambda file: opened.append(file) or open_file(file))
    letters = [chr(images[0, 0, 0, 0]) for images, _ in loader]
    images = loader.batches.split.images
    assert sorted(letters) == [*"abcdefghijklmnopqrstuvwx"] != letters
    assert len(opened) <= 12 and 1 < len(images._held) <= images.blocks_at_once + 1 < 8


@given(
    separator=st.sampled_from([",", ";", "\t", ", "]),
    ids=st.sampled_from(["{}", "{}.png", "images/{}.png", "C:\\data\\images\\{}.png"]),
    header=st.sampled_from([("id", "label"), ("Image Name", "BREED"), ("x", "y")]),
    title=st.sampled_from([[], ["My labels", ""]]),
    is_swapped=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_table_reads_alike_however_it_was_saved(
    tmp_path_factory, separator, ids, header, title, is_swapped, encoding
):
    root, labels = tmp_path_factory.mktemp("set"), {"a": "süß", "c": "big cat", "b": "süß"}
    write_flat(root / "images", "abc")
    rows = [header, *((ids.format(name), label) for name, label in labels.items())]
    lines = [separator.join(row[::-1] if is_swapped else row) for row in rows]
    (root / "Labels.CSV").write_bytes("\r\n".join([*title, *lines, separator, ""]).encode(encoding))
    assert trained_on(root) == labels


@pytest.mark.parametrize(
    ("text", "settings", "expected"),
    [
        ('{"file_name": "a.png", "label": "x"}\n\n{"file_name": "b.png", "label": 2}', {}, ["x", "2"]),
        ('{"file_name": "a.png", "labels": ["x", "y"]}\n{"file_name": "b.png", "labels": []}', {}, ["x+y", ""]),
        ("a.png,x\nb.png,y", {}, ["x", "y"]),
        ("a.png,007,\n# a remark\nb.png,7x,blurred", {"label_column": "label"}, ["007", "7x"]),
        (",id,label\n0,a,1.0\n1,b,0", {"class_names": ["no", "yes"]}, ["yes", "no"]),
        ("id,x,y\na,1,0\nb,0,1", {}, ["x", "y"]),
        ("id,x,y,z\na,1,1,0\nb,0,0,1", {"label_column": ["x", "y"]}, ["x+y", ""]),
        ("id,tags\na,\"['x', 'y']\"\nb,[]", {}, ["x+y", ""]),
        ("id,label\na,x;\nb,y", {}, ["x;", "y"]),
        ("id,tags\na,x|y\nb,y", {}, ["x+y", "y"]),
        ("id,tags\na,x y\nb,y", {"multi_label": True}, ["x+y", "y"]),
        ("id,tags\na,x y\nb,y", {"multi_label": False}, ["x y", "y"]),
        ("id,tags\na,x z\nb,y\na,y", {"multi_label": True}, ["x z+y", "y"]),
        ("id,kind,age\na,x,3\nb,y,4", {"label_column": "Kind"}, ["x", "y"]),
        ("id,label\na,x\nb,y\nq,y", {"bad_files": "skip"}, ["x", "y"]),
    ],
)
def test_the_forms_of_a_table(text, settings, expected):
    write_flat("set", "ab"), Path("table.txt").write_text(text)
    assert trained_on("set", labels_path="table.txt", **settings) == dict(zip("ab", expected, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,kind,age\na,x,3\nb,y,4", "label_column: .* has the columns kind, age"),
        ("id,is_train,cancer\na,1,0\nb,0,1", "label_column"),
        ("id,tags\na,x y\nb,x z", "one class or several"),
        ("id,label,target\na,x,0\nb,y,1", "label_column"),
        ("one,two,label\na,b,x\nb,a,y", "id_column: .* both one and two"),
        ("id,tags\na,x y\nb,y\nc,x", "multi_label: 'x y' .* one class or several"),
        ("id,label\na,x\na,y", "multi_label: .* different labels in two rows"),
        ("id,label\na,x\nq,y", "names 'q', which is not in set"),
        ("id,label\np,x\nq,y", "no column names an image"),
        ("id,label\na,x\nb,", "1 of its images have no label"),
        ("id,label\na,Cat\nb,cat", "both the labels 'Cat' and 'cat'"),
        ("id,label\na,cat.\nb,\uff43at", "both the labels 'cat.' and '\uff43at'"),
        ("id,label\na,x\nb,y,z\nc,x", "line 3 has 3 cells"),
        ("id,label\nd,x\nb,y", "'d' could be 1/d.png and 2/d.png"),
        ("a,x\nb,y\nc,x", "has no header"),
        ("id,label,split\na,x,train\nb,y,holdout", "holds 'holdout'"),
        ("id,label,split,patient\na,x,train,1\nb,y,train,2\nc,y,val,2", "1 groups, such as patients"),
        ('{"id": "a", "label": "x"}\n[1]', "line 2: is not a JSON object"),
        ("id,label", "has no rows"),
    ],
)
def test_a_table_that_is_bad_or_ambiguous(text, message):
    write_flat("set", "abc"), write_flat("set/1", "d"), write_flat("set/2", "d"), Path("t.csv").write_text(text)
    with pytest.raises(lt.InputError, match=message):
        trained_on("set", labels_path="t.csv")


def test_a_split_column_is_followed():
    write_flat("set/images")
    splits = ["Train", "train", "train", "valid", "test", "test"]
    Path("set/meta.csv").write_text(
        "id,label,split" + "".join(f"\n{n},{'xy'[ord(n) % 2]},{s}" for n, s in zip("abcdef", splits, strict=True))
    )
    assert [sorted(served("set", stage)) for stage in ("fit", "validate", "test")] == [[*"abc"], ["d"], [*"ef"]]


@given(st.lists(st.integers(0, 5), min_size=12, max_size=12), st.floats(0.1, 0.6))
def test_no_patient_is_on_both_sides(tmp_path_factory, patients, fraction):
    root, names = tmp_path_factory.mktemp("set"), "abcdefghijkl"
    write_flat(root, names)
    (root / "a.csv").write_text(
        "id,label,Patient ID" + "".join(f"\n{n},{'xy'[ord(n) % 2]},{p}" for n, p in zip(names, patients, strict=True))
    )
    training = served(root, "fit", val_fraction=fraction)
    sides = [
        {patient for name, patient in zip(names, patients, strict=True) if (name in training) == side}
        for side in (True, False)
    ]
    assert sides[0] and not sides[0] & sides[1] and (sides[1] or len(sides[0]) < 3)


@pytest.mark.parametrize(
    ("val", "table", "text"),
    [
        ("val/images", "set/val/val_annotations.txt", "e.png\ty\t0\t0\t4\t4\nf.png\tx\t0\t0\t4\t4"),
        ("val", "LOC_val_solution.csv", "ImageId,PredictionString\ne,y 1 2 3 4 y 5 6 7 8\nf,x 1 2 3 4"),
        (
            "validation",
            "set/validation/metadata.jsonl",
            '{"file_name": "e.png", "label": "y"}\n{"file_name": "f.png", "label": "x"}',
        ),
    ],
)
def test_a_flat_validation_folder_beside_class_folders(val, table, text):
    write_flat("set/train/x/images", "ab"), write_flat("set/train/y/images", "cd")
    write_flat(f"set/{val}", "ef"), write_flat("set/test/images", "g"), Path(table).write_text(text)
    assert served("set") == {"e": "y", "f": "x"}


@pytest.mark.parametrize(
    ("folders", "table"),
    [
        ({"HAM10000_images_part_1": "a", "HAM10000_images_part_2": "b"}, "HAM10000_metadata.csv"),
        ({"train_images": "ab", "test_images": "c", "train_thumbnails": "cd", "test_thumbnails": "d"}, "train.csv"),
        ({"data/train/batch_a": "a", "data/train/batch_b": "b"}, "data/train/metadata.csv"),
        ({"train": "ab", "test": "c"}, "labels.csv"),
    ],
)
def test_a_table_wins_over_folders_that_speak_of_stores(folders, table):
    for folder, names in folders.items():
        write_flat(f"set/{folder}", names)
    Path("set", table).write_text("id,label\na,x\nb,y" + "\nc,x" * (table == "labels.csv"))
    assert trained_on("set") == served("set", val_path="set") == {"a": "x", "b": "y"}


def test_two_tables_must_not_share_an_image():
    (
        write_flat("set"),
        Path("set/train.csv").write_text("id,label\na,x\nb,y"),
        Path("set/val.csv").write_text("id,label\nb,y"),
    )
    with pytest.raises(lt.InputError, match=r"1 images such as set/b\.png are in both training and validation"):
        trained_on("set")


def test_parquet_files_of_another_split_stay_out(capsys):
    write_flat("a/1", "a"), write_flat("a/0", "b"), write_flat("hub/assets", "c")
    write_parquet("hub/data/train.parquet", files := labelled_files("a"))
    write_parquet("hub/data/unlabeled.parquet", files, labelled=False)
    assert trained_on("hub") == {"a": "1", "b": "0"} and "of no known split" in capsys.readouterr().err
    with pytest.raises(lt.InputError, match="2 of its images have no label"):
        trained_on("hub/data/unlabeled.parquet")


def test_splits_and_stores_are_not_taken_for_classes(capsys):
    files = labelled_files(write_pictures("first", 1, {"x": (9, 9, 99)}))
    (write_kaggle("kaggle", files) / "train.csv").unlink()
    with pytest.raises(lt.InputError, match=r"train_images: has images but no class folders.*data\.labels_path"):
        trained_on("kaggle")
    write_flat("stores/images_001", "ab"), write_flat("stores/images_002", "cd")
    with pytest.raises(lt.InputError, match="images_001, images_002 are named as splits or stores"):
        trained_on("stores")
    write_flat("intel/seg_train/x", "a"), write_flat("intel/seg_train/y", "b"), write_flat("intel/seg_test/y", "c")
    assert served("intel", "test") == {"c": "y"}
    for letter, name in zip("abc", ("train_station", "test_tube", "cat"), strict=False):
        write_flat(f"things/{name}", letter), write_flat("things/dog", "d")
    Path("things/notes.csv").write_text("id,label\na,q"), shutil.copy("kaggle/test.csv", "things/old.zip")
    assert trained_on("things")["a"] == "train_station" and not capsys.readouterr().err
    write_flat("things/images", "e"), Path("things/notes.csv").unlink()
    with pytest.raises(lt.InputError, match="its folder images is named like a split or a folder of images"):
        trained_on("things")
    assert trained_on("things", class_names=["train_station", "test_tube", "cat", "dog", "images"])["e"] == "images"


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.parquet", "test_batch.bin"])
def test_a_damaged_store_is_named(name):
    Path(name).write_bytes(b"nothing of the kind" * 99)
    with pytest.raises(lt.InputError, match=f"{name}: is cut short"):
        trained_on(name)


@pytest.mark.parametrize(
    ("train", "test", "names", "start"),
    [("data_batch_1", "test_batch", "batches.meta", []), ("train", "test", "fine_label_names", [7])],
)
def test_cifars_batches(train, test, names, start):
    Path("cifar").mkdir(), Path(f"cifar/{names}.txt").write_text("ship\ncat\n\n")
    planes = np.random.default_rng(0).integers(256, size=(3, 3072))
    for name, rows in {train: [0, 1], test: [2]}.items():
        np.array([[*start, 1 - row % 2, *planes[row]] for row in rows], np.uint8).tofile(f"cifar/{name}.bin")
    data = VisionDataModule("cifar", batch_size=1)
    ((images, labels),) = data.test_dataloader()
    assert (
        data.classes == ["ship", "cat"] and labels.tolist() == [1] and images.flatten().tolist() == planes[2].tolist()
    )


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_can_be_seen(ink, ground):
    picture = Image.new("RGBA", (4, 4), (ink, ink, ink, 0))
    picture.putpixel((0, 0), (ink, ink, ink, 255)), picture.save("a.png")
    (data := VisionDataModule("a.png", image_size=4, full_crop=True)).setup("predict")
    ((images, _),) = data.predict_dataloader()
    assert images[0, 0, 0].tolist() == [ink, ground, ground, ground]


@pytest.mark.slow
def test_a_cameras_bits_are_found_and_kept_with_the_model(command):
    def served_to(run, stage="predict", path="deep/x/0.tif"):
        data = VisionDataModule(path)
        connect(lt.load(run), data, stage)
        return next(iter(data.predict_dataloader()))[0].max().item()

    for name, level in {"x": 100, "y": 1000}.items():
        Path("deep", name).mkdir(parents=True)
        for number in range(4):
            Image.fromarray(np.full((8, 8), level + number, np.uint16)).save(f"deep/{name}/{number}.tif")
    options = folder_run("deep", "--name=a", "--data.val_fraction=0")
    assert "1,023 as white" in command("fit", *options, "--trainer.max_steps=1").out
    assert served_to("runs/a") == 25


def test_an_accent_is_one_letter_however_it_was_saved():
    assert set(read_labels({"label": ["caf\xe9", "cafe\u0301"]}, None, "table")[0]) == {("caf\xe9",)}


def test_the_format_says_that_folders_are_classes_or_that_a_table_has_the_labels():
    write_flat("set/images", "a"), write_flat("set/test_images", "b")
    assert trained_on("set", format="folders") == {"a": "images", "b": "test_images"}
    write_flat("days/monday", "a"), write_flat("days/tuesday", "b")
    with pytest.raises(lt.InputError, match="format: days has no table"):
        trained_on("days", format="table")
    Path("days/kinds.csv").write_text("id,label\na,x\nb,y")
    assert trained_on("days") == {"a": "monday", "b": "tuesday"}
    assert trained_on("days", format="table") == {"a": "x", "b": "y"}
    shutil.make_archive("packed/days", "zip", "days")
    assert trained_on("packed", format="table") == trained_on("packed/days.zip", format="table") == {"a": "x", "b": "y"}


def test_the_format_chooses_among_the_datasets_in_one_folder():
    write_flat("set/x", "a"), write_parquet("set/train.parquet", [("y", "b.png", grey_png(98))])
    write_tar_shards("set", [("z", "c.png", grey_png(99))], shards=1)
    write_shard(Path("set/train_records/a.tfrecord"), [example(grey_png(100), 0)])
    (
        write_idx("set/train-images-idx3-ubyte", np.full((1, 4, 4), 101)),
        write_idx("set/train-labels-idx1-ubyte", np.zeros(1)),
    )
    formats = ("folders", "parquet", "webdataset", "tfrecord", "idx")
    assert [[*trained_on("set", format=format)] for format in formats] == [[letter] for letter in "abcde"]
    with pytest.raises(lt.InputError, match="holds no cifar data"):
        trained_on("set", format="cifar")


def test_the_format_holds_for_the_validation_data_too():
    classes = {"icon": (0, 0, 0), "test": (200, 200, 200)}
    paths = [write_pictures(name, classes=classes, seed=seed) for seed, name in enumerate(("first", "second"))]
    data = VisionDataModule(*paths, format="folders", batch_size=4)
    assert "validation on 12 images" in data.check_input("fit") and data.classes == ["icon", "test"]
