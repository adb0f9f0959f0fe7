"""What is trained on, what chooses a checkpoint and what is tested stay apart."""

import shutil
from pathlib import Path

import pytest
import torch

import lightning_tasks as lt
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.datamodules.vision.formats import folders, parquet
from tests.vision.support import labelled_files, write_parquet
from tests.vision.test_formats import served, write_flat


@pytest.fixture(params=["read through", "large"])
def any_size(request, monkeypatch):
    monkeypatch.setattr(folders, "CHECKED_FILES", 2000 if request.param == "read through" else 0)


def write_set(**splits):
    """The first half of a split's letters are of one class."""
    for split, names in splits.items():
        write_flat(f"set/{split}/x", names[: len(names) // 2]), write_flat(f"set/{split}/y", names[len(names) // 2 :])


def test_without_a_test_split_nothing_is_tested():
    write_set(train="abcd", val="ef")
    for settings in ({}, {"test_path": "set/val"}):
        with pytest.raises(lt.InputError, match="there is no test split"):
            served("set", "test", **settings)
    with pytest.raises(lt.InputError, match="test_path: is the training data too"):
        served("set", "test", test_path="set/train")


def test_a_test_split_that_has_validated_is_not_tested():
    write_set(train="abcd", test="ef")
    assert served("set", strict_layout=False) == served("set", "test") == {"e": "x", "f": "y"}
    with pytest.raises(lt.InputError, match="there is no test split"):
        served("set", "test", strict_layout=False)


def test_the_built_in_images_have_three_splits():
    data = VisionDataModule()
    assert data.check_input("fit").startswith("6,500 images") and data.check_input("test").startswith("1,000 images")


def test_a_copy_of_the_training_split_is_refused(any_size):
    write_set(train="abcd", val="ef"), shutil.copy("set/train/x/a.png", "set/val/x")
    with pytest.raises(lt.InputError, match=r"1 images such as set/val/x/a\.png are in both training and validation"):
        served("set", "fit")


def test_copies_under_other_names_are_not_scored(any_size):
    write_set(train="abcd", val="ef", test="gh")
    for source, copy in {"train/x/a": "val/x/1", "train/x/b": "test/x/2", "val/x/e": "test/x/3"}.items():
        shutil.copy(f"set/{source}.png", f"set/{copy}.png")
    assert [sorted(served("set", stage)) for stage in ("fit", "validate", "test")] == [[*"abcd"], [*"ef"], [*"gh"]]


def test_no_copy_straddles_the_hold_out(any_size):
    write_set(train="abcdefghijklmnop")
    for path in sorted(Path("set/train").glob("*/*"))[::2]:
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    assert (val := served("set", val_fraction=0.4)) and not val.keys() & served("set", "fit", val_fraction=0.4).keys()


def test_one_row_does_not_label_an_image_of_each_split():
    write_flat("set/train", "ab"), write_flat("set/val", "cd"), Path("set/val/d.png").rename("set/val/a.png")
    Path("set/labels.csv").write_text("id,label\na,x\nb,y\nc,y")
    with pytest.raises(lt.InputError, match="1 images are in both training and validation"):
        served("set", "fit")
    Path("set/labels.csv").write_text("id,label\ntrain/a.png,x\ntrain/b.png,y\nval/c.png,x\nval/a.png,y")
    assert (served("set", "fit"), served("set")) == ({"a": "x", "b": "y"}, {"c": "x", "d": "y"})


def test_validation_and_test_data_within_the_training_folder_are_not_trained_on():
    write_set(train="abcd", **{"train/kept": "ef", "train/x/more": "gh"})
    paths = {"val_path": "set/train/kept", "test_path": "set/train/x/more"}
    assert served("set", "fit", **paths) == {"a": "x", "b": "x", "c": "y", "d": "y"}
    assert (served("set", **paths), served("set", "test", **paths)) == ({"e": "x", "f": "y"}, {"g": "x", "h": "y"})
    with pytest.raises(lt.InputError, match="val_path: is the training data too"):
        served("set", "fit", val_path="set/train")


def test_parquet_that_is_sorted_by_class_is_shuffled_whole(monkeypatch):
    for label in range(10):
        write_flat(f"a/{label}", [f"{n}{chr(97 + label)}" for n in range(20)])
    write_parquet("a.parquet", labelled_files("a"), 20)
    monkeypatch.setattr(parquet, "WINDOW_BYTES", 5000)
    data = VisionDataModule("a.parquet", image_size=4, batch_size=50, val_fraction=0)
    batches = list(data.train_dataloader())
    assert min(len(labels.unique()) for _, labels in batches) >= 9
    images, labels = map(torch.cat, zip(*batches, strict=True))
    assert [data.classes[label] for label in labels] == [str(level - 97) for level in images[:, 0, 0, 0].tolist()]
