"""Folders as people have them, shards, IDX files and the cache."""

import gzip
import io
import json
import os
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from benchmarks.short_runs.inputs import COLOURS, write_pictures
from benchmarks.short_runs.results import assert_identical
from lightning_tasks import InputError
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.datamodules.vision.decoding import Decoder, Reader
from lightning_tasks.datamodules.vision.formats import folders
from lightning_tasks.datamodules.vision.formats.arrays import read_idx
from lightning_tasks.datamodules.vision.formats.tfrecords import RecordImages, parse_example
from lightning_tasks.storage.stores import BadFile
from tests.vision.support import ODD, example, folder_run, write_idx, write_shard

EXPECTED = json.loads((ODD / "expected.json").read_text(encoding="utf-8"))
READ = Reader(Decoder(10**8, keeps_alpha=False))  # as the reference values and earlier runs have it


def data_at(path, **settings):
    return VisionDataModule(path, **{"batch_size": 2, "image_size": 8} | settings)


def labels_of(loader):
    return torch.cat([labels for _, labels in loader]).tolist()


def names_of(loader):
    (split,) = getattr(loader.batches, "splits", None) or [loader.batches.split]
    return {split.images.name(index) for index in split.indices.tolist()}


@pytest.fixture
def large(monkeypatch):
    """Any folder counts as too large to be read through before training."""
    monkeypatch.setattr(folders, "CHECKED_FILES", 0)


@pytest.mark.parametrize("name", EXPECTED["files"])
def test_each_odd_file_has_its_outcome(name):
    expected, path = EXPECTED["files"][name], ODD / name
    data = data_at(ODD, bad_files="skip")
    split = (
        data.train_dataloader().batches.split if name.startswith("train") else data.val_dataloader().batches.splits[0]
    )
    found = [
        n
        for n, index in enumerate(split.indices.tolist())
        if Path(split.images.name(index)).resolve() == path.resolve()
    ]
    assert path.is_file() and len(found) == (expected["outcome"] == "load")
    if expected["outcome"] == "bad":
        with pytest.raises(BadFile, match=path.name):
            READ(str(path))
    for position in found:
        image, label = split.read(position, READ)
        assert (image.dtype, image.shape, label) == (torch.uint8, (3, 32, 48), expected["label"])
        quadrants = torch.stack([image[:, row, column] for row in (8, 24) for column in (12, 36)])
        assert (quadrants - torch.tensor(expected["quadrants"])).abs().max() <= 4


def test_bad_files_are_an_error_that_names_the_option_or_are_reported(command):
    error = command("fit", *folder_run(ODD), expect=2).err
    assert "empty.jpg: is empty, and 2 more" in error and "--data.bad_files skip" in error
    assert not Path("runs").exists()
    outcome = command("fit", *folder_run(ODD, "--data.bad_files=skip", "--name=odd"))
    assert outcome.err.count("it is left out") == 3 == len(outcome.err.splitlines())
    assert "18 images" in outcome.out and "validation on 3 images" in outcome.out and "missing: bird" in outcome.out
    saved = torch.load("runs/odd/checkpoints/last.ckpt", weights_only=True)
    assert saved["hyper_parameters"]["spec"]["classes"] == EXPECTED["classes"]


def test_a_class_missing_from_one_split_does_not_shift_the_labels():
    assert labels_of(data_at(ODD, bad_files="skip").val_dataloader()) == [1, 2, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_in_a_large_folder_a_bad_file_is_met_when_it_is_reached(large, workers):
    with pytest.raises(InputError, match=r"^\S+/dog/\w+\.jpg: .*--data.bad_files skip\.$"):
        list(data_at(ODD, batch_size=21, num_workers=workers).train_dataloader())
    skipping = data_at(ODD, batch_size=21, num_workers=workers, bad_files="skip", val_path=ODD / "train/..")
    ((images, _),) = skipping.train_dataloader()
    assert len(images) == 21 and images.flatten(1).float().mean(dim=1).min() > 20
    assert (
        len(labels_of(data_at(ODD, bad_files="skip", val_path=ODD / "train", strict_layout=False).val_dataloader()))
        == 18
    )


def test_a_jpeg_that_lacks_its_middle_is_bad_and_one_with_stray_bytes_is_not():
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save("whole.jpg")
    data = Path("whole.jpg").read_bytes()
    Path("hole.jpg").write_bytes(data[:1000] + data[-2:])
    Path("stray.jpg").write_bytes(data[:-2] + bytes(range(1, 40)) + data[-2:])
    with pytest.raises(BadFile, match="damaged"):
        READ("hole.jpg")
    assert torch.equal(READ("stray.jpg"), READ("whole.jpg"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_pixels_are_pillows_in_every_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (24, 40, 3), np.uint8)).save("a.jpg", exif=exif)
    with Image.open("a.jpg") as picture:
        assert np.array_equal(READ("a.jpg").permute(1, 2, 0), ImageOps.exif_transpose(picture))
    assert sorted(Reader(Decoder(10**8, max_side=10))("a.jpg").shape) == [3, 6, 10]


@pytest.mark.parametrize("edge", [12_000, 60_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(edge):
    Image.new("L", (8, 8)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">2I", edge, edge) + file.getvalue()[24:29]
    root = write_pictures("pictures")
    (root / "red/huge.png").write_bytes(
        file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    )
    with pytest.raises(InputError, match=r"huge.png: has .*data.max_pixels"):
        data_at(root).check_input("fit")


def test_the_held_out_fraction_is_of_each_class_and_leaks_nothing():
    root = write_pictures("pictures", per_class=10)
    for path in sorted(root.glob("red/*")):
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    data = data_at(root, val_fraction=0.3)
    train, val = names_of(data.train_dataloader()), names_of(data.val_dataloader())
    assert sorted(labels_of(data.val_dataloader())) == [0] * 3 + [1] * 3 + [2] * 6 and len(train) == 28
    assert not {Path(name).read_bytes() for name in train} & {Path(name).read_bytes() for name in val}
    assert names_of(data_at(root, val_fraction=0.3, seed=5).val_dataloader()) == val

    data.config = data.config.changed(path=write_pictures("shrunk", per_class=10, size=(8, 8), suffix=".jpg"))
    data.settings_changed()
    later = {name.replace("shrunk", "pictures").replace(".jpg", ".png") for name in names_of(data.train_dataloader())}
    assert len(later) == 21 and not later & val and names_of(data.val_dataloader()) == val


def test_split_folders_in_any_case_accents_in_any_form_and_links():
    write_pictures("my set/Training", classes={"café": (99, 99, 99), "Tea": (200, 99, 99)})
    write_pictures(
        "my set/VALID", 1, {unicodedata.normalize("NFD", "café"): (99, 99, 99), "tea": (200, 99, 99)}, seed=1
    )
    Path("my set/Training/Tea/up").symlink_to("..")
    Path("my set/Training/more").symlink_to(write_pictures("elsewhere").absolute() / "red")
    data = data_at("my set")
    assert data.classes == ["Tea", "café", "more"] and labels_of(data.val_dataloader()) == [1, 0]
    assert len(names_of(data.train_dataloader())) == 18


@pytest.mark.parametrize("fraction", [None, 0.2])
def test_a_labelled_test_split_never_validates(fraction):
    write_pictures("set/train")
    write_pictures("set/test", 1, seed=1)
    held_out = data_at("set", val_fraction=fraction)
    assert all("train" in name for name in names_of(held_out.val_dataloader()))
    assert all("test" in name for name in names_of(held_out.test_dataloader()))
    write_pictures("contest/train")
    shutil.copytree("set/test/red", "contest/test")
    assert "held-out" in data_at("contest").check_input("fit")


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda: shutil.copytree("set/train/red", "set/val"), r"val: has images but no class folders. Move each"),
        (
            lambda: write_pictures("set/val", 1, {"reds": COLOURS["red"]}, seed=1),
            r"has the class reds.*Did you mean red\?",
        ),
        (lambda: Path("set/val").mkdir(), "val: holds no images"),
        (lambda: Path("set/train").rename("set/val"), "has no train split"),
        (lambda: [shutil.rmtree(f"set/train/{name}") for name in ("red", "blue")], "the one class green"),
        (lambda: shutil.rmtree("set"), r"data\.path: .* does not exist"),
    ],
)
def test_a_folder_that_cannot_be_trained_on_says_why(prepare, message, command):
    write_pictures("set/train")
    prepare()
    with pytest.raises(InputError, match=message.removeprefix(r"data\.")):
        data_at("set").check_input("fit")
    command("fit", *folder_run("set"), expect=2)


def as_shards(root, indexed):
    for split in ("train", "val"):
        files = sorted(Path("source", split).glob("*/*"))
        records = [example(p.read_bytes(), sorted(COLOURS).index(p.parent.name), p.name) for p in files]
        for number, part in enumerate((records[:2], records[2:])):
            index = write_shard(Path(root, f"{split}_records", f"{split}-{number}-2.tfrecord"), part)
            if indexed:
                Path(root, f"{split}_indexes").mkdir(exist_ok=True)
                Path(root, f"{split}_indexes", f"{split}-{number}-2.idx").write_text(index if number else "0 5\n")


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_give_the_batches_of_their_folders(indexed):
    write_pictures("source/train", suffix=".jpg")
    write_pictures("source/val", 2, suffix=".jpg", seed=1)
    as_shards("shards", indexed)
    as_shards("source", indexed)
    plain = data_at("source")
    for data in (data_at("shards", cache_path="cache"), data_at("source", use_tfrecords=True)):
        assert "train_records" in data.check_input("fit")
        for _ in range(2):
            assert_identical(list(data.train_dataloader()), list(plain.train_dataloader()))
            assert_identical(list(data.val_dataloader()), list(plain.val_dataloader()))
    assert data.classes == sorted(COLOURS) and data_at("shards").classes == ["0", "1", "2"]
    assert next(iter(data_at("shards").predict_dataloader()))[1][0] == "shards/train_records/train-0-2.tfrecord#0.jpg"


def test_damaged_shards_are_named():
    picture = (write_pictures("source") / "red/0.png").read_bytes()
    shard = Path("set/train_records/a.tfrecord")
    write_shard(shard, [example(picture, 0), example(picture, 7), b"\xff" * 20])
    with pytest.raises(InputError, match=r"a.tfrecord#1: has the label 7, and there are 2 classes"):
        list(data_at("set", test_path="set", num_classes=2).test_dataloader())
    with pytest.raises(InputError, match=r"a.tfrecord, the record at byte [\d,]+: is damaged"):
        list(data_at("set", test_path="set").test_dataloader())
    shard.write_bytes(shard.read_bytes()[:-3])
    with pytest.raises(InputError, match=r"a.tfrecord: at byte [\d,]+ it is cut short"):
        data_at("set").check_input("fit")


@given(st.binary(max_size=300), st.integers(0, 2**31 - 1), st.text(max_size=9), st.booleans())
def test_an_example_comes_back(data, label, name, packed):
    features = parse_example(example(data, label, name, packed))
    assert (bytes(features["image/encoded"]), features["image/class/label"]) == (data, label)
    assert bytes(features["image/filename"]).decode() == name


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.booleans())
def test_an_idx_file_comes_back(tmp_path_factory, shape, zipped):
    path, array = tmp_path_factory.mktemp("idx") / "file", np.random.default_rng(0).integers(0, 256, shape)
    write_idx(path, array)
    path.write_bytes(gzip.compress(path.read_bytes()) if zipped else path.read_bytes())
    assert np.array_equal(read_idx(path), array)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match="cannot be read"):
        read_idx(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_idx_files_with_their_names(encoding):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10, 10))
    for split, own in {"TRAIN": 255 - pixels, "t10k": pixels}.items():
        write_idx(f"set/{split}-images.idx3-ubyte", own)
        write_idx(f"set/{split}-labels.idx1-ubyte", np.arange(6) % 2)
    Path("set/Classes.TXT").write_bytes("süß\r\n\r\n猫 \r\n".encode(encoding))
    data = VisionDataModule("set", batch_size=6)
    ((images, labels),) = data.test_dataloader()
    assert data.classes == ["süß", "猫"] and np.array_equal(images[:, 0], pixels) and labels.tolist() == [0, 1] * 3
    write_idx("set/t10k-labels.idx1-ubyte", np.arange(5))
    with pytest.raises(InputError, match="has 5 labels for 6 images"):
        VisionDataModule("set", batch_size=6).check_input("test")
    Path("set/TRAIN-images.idx3-ubyte").write_bytes(b"\0\0\x08\x03" + struct.pack(">3I", 10**6, 1000, 1000))
    with pytest.raises(InputError, match="limit"):
        VisionDataModule("set").check_input("fit")


def test_the_cache_gives_the_same_batches_without_decoding_and_notices_changes(large, monkeypatch):
    root = write_pictures("pictures", suffix=".bmp")

    def batches(**settings):
        return list(data_at(root, val_fraction=0, **settings).train_dataloader())

    expected = batches()
    assert_identical(batches(cache_path="cache"), expected)
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "__call__", None)
        assert_identical(batches(cache_path="cache"), expected)

    # Neither its size nor its modification time gives the new file away.
    before = (root / "red/0.bmp").stat()
    shutil.copyfile(root / "blue/0.bmp", root / "red/0.bmp")
    os.utime(root / "red/0.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    for entry in sorted(Path("cache").glob("*/*"))[:5]:
        entry.write_bytes(entry.read_bytes()[:100])
    assert any(not torch.equal(new[0], old[0]) for new, old in zip(batches(), expected, strict=True))
    assert_identical(batches(cache_path="cache"), batches())
    assert_identical(batches(cache_path="cache", max_side=10), batches(max_side=10))


@pytest.mark.parametrize("place", [2, 9, -200, -2], ids=["length", "its checksum", "image", "the last checksum"])
def test_a_changed_byte_in_a_record_is_named(place):
    write_shard(shard := Path("shard.tfrecord").absolute(), [example(bytes(500), 1)])
    records, raw = RecordImages(shard.parent, [shard], labelled=True), bytearray(shard.read_bytes())
    assert records.name(0) == "shard.tfrecord#0"
    raw[place] ^= 1
    shard.write_bytes(raw)
    with pytest.raises(InputError, match=r"shard.tfrecord, the record at byte 0: is damaged, as its checksum shows"):
        records.name(0)
