"""Images of more than 8 bits, and files that are not read."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lightning_tasks as lt
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.datamodules.vision.spec import VisionRequirements, VisionSpec
from lightning_tasks.storage.migrations import upgrade_export
from tests.vision.test_formats import trained_on, write_flat

COLOUR = np.array([[[4095, 2048, 0], [16, 1000, 3000]]] * 2)


def write_png(path, values, kind=2):
    pixels = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", 2, 2, 16, kind, 0, 0, 0), b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_tiff(path, values, compression, planes=1):
    pixels = values.astype("<u2").tobytes()
    pixels = zlib.compress(pixels) if compression == 8 else pixels
    tags = {256: 2, 257: 2, 258: 16, 259: compression, 262: 2, 273: 134, 277: 3, 278: 2, 279: len(pixels), 284: planes}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    Path(path).write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixels)


def decoded(path, decoding=None, **settings):
    data = VisionDataModule(path, image_size=2, full_crop=True, **settings)
    data.data_spec("predict", VisionRequirements(VisionSpec(decoding=decoding)))
    return next(iter(data.predict_dataloader()))[0].permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    "write",
    [
        lambda path: write_png(path, COLOUR),
        lambda path: write_png(path, np.dstack([COLOUR, np.full((2, 2), 65535)]), kind=6),
        lambda path: write_tiff(path, COLOUR, compression=1),
        lambda path: write_tiff(path, COLOUR, compression=8),
        lambda path: Path(path).write_bytes(b"P6 2 2 65535\n" + COLOUR.astype(">u2").tobytes()),
    ],
    ids=["PNG", "PNG with alpha", "TIFF", "deflated TIFF", "PPM"],
)
def test_a_12_bit_colour_camera_reaches_white(write):
    write("a.png")
    assert decoded("a.png")[0, 0].tolist() == [[255, 128, 0], [1, 62, 187]]


def test_16_bit_planes_are_refused_rather_than_misread():
    write_tiff("a.tif", COLOUR.transpose(2, 0, 1), compression=1, planes=2)
    with pytest.raises(lt.InputError, match="has a 16-bit plane for each colour"):
        decoded("a.tif")


def test_16_bit_grey_with_alpha():
    write_png("a.png", np.array([[[1023, 65535], [400, 65535]]] * 2), kind=4)
    assert decoded("a.png")[0, 0, :, 0].tolist() == [255, 100]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([[200, 250], [200, 320]], np.float32, [[100, 125], [100, 159]]),
        ([[0.2, 1], [0.2, np.nan]], np.float32, [[51, 255], [51, 0]]),
        ([[-1000, -500], [40, 1200]], np.float32, [[2, 43], [88, 185]]),
        ([[-1000, -500], [40, 1200]], np.int32, [[1, 26], [53, 111]]),
    ],
)
def test_32_bit_images_share_one_scale(values, kind, expected):
    Path("set").mkdir()
    for number, row in enumerate(values):
        Image.fromarray(np.array([row, row], kind)).save(f"set/{number}.tif")
    assert decoded("set")[:, 0, :, 0].tolist() == expected


def test_a_stored_model_sees_deep_images_as_it_did():
    decoding = upgrade_export({"preprocessing": {}, "decoding": {"white_level": 65535, "keeps_alpha": True}})[
        "decoding"
    ]
    write_png("a.png", COLOUR), Image.fromarray(np.full((2, 2), 200, np.float32)).save("b.tif")
    assert decoded("a.png", decoding)[0, 0, 0].tolist() == [15, 8, 0] and decoded("b.tif", decoding).max() == 200


def test_an_image_of_a_format_that_is_not_read_is_a_bad_file():
    write_flat("set/x", "a"), write_flat("set/y", "b"), Path("set/x/a.CR2").touch()
    assert len(trained_on("set")) == 2
    Path("set/y/c.HEIC").touch()
    with pytest.raises(lt.InputError, match=r"c\.HEIC: is HEIC, and only JPEG, .*bad_files skip"):
        trained_on("set")
    with pytest.raises(lt.InputError, match="is HEIC"):
        decoded("set")
    assert len(trained_on("set", bad_files="skip")) == 2


@pytest.mark.parametrize("name", ["a.pdf", "a.jpg", "a.zip", "a.tar", "a.parquet", "a.tfrecord", "images-idx3-ubyte"])
def test_a_file_of_another_kind_is_named_for_what_it_is(name):
    Image.new("L", (4, 4)).save(name, "PDF")
    with pytest.raises(lt.InputError, match=f"{name}: is in the PDF format"):
        trained_on(name) if name != "a.jpg" else decoded(name)


def test_a_table_of_another_kind_is_named_for_what_it_is():
    write_flat("set", "ab"), Image.new("L", (4, 4)).save("labels.csv", "JPEG")
    with pytest.raises(lt.InputError, match=r"labels\.csv: is in the JPEG format.*CSV"):
        trained_on("set", labels_path="labels.csv")
