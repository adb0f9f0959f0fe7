"""Calibration, ``predict`` in Python, and exports that stand in for their run."""

import csv
import json
from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image

import lightning_tasks as lt
from benchmarks.short_runs.inputs import write_pictures
from lightning_tasks.cli.main import main
from lightning_tasks.vision import calibration
from lightning_tasks.vision.model_card import model_card
from tests.vision.support import folder_run

TIMMS = ["--model.name=test_resnet", "--model.network_args={}", "--data.image_size=16", "--data.max_side=18"]


@pytest.mark.parametrize("sharpening", [0.25, 1, 4])
def test_the_temperature_undoes_a_sharpening(sharpening):
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 5)
    summary = calibration.softmax_summary(logits * sharpening, logits.softmax(1).multinomial(1)[:, 0])
    assert calibration.softmax_temperature(summary) == pytest.approx(sharpening)
    torch.testing.assert_close(calibration.softmax_confidence(summary, sharpening), logits.softmax(1).amax(1))
    assert calibration.sigmoid_temperature(logits * sharpening, logits.sigmoid().bernoulli()) == pytest.approx(
        sharpening
    )


def test_a_few_images_that_are_all_right_do_not_ask_for_certainty():
    summary = calibration.softmax_summary(3 * torch.eye(2).repeat(4, 1), torch.arange(8) % 2)
    confidence = calibration.softmax_confidence(summary, calibration.softmax_temperature(summary))
    assert confidence.tolist() == pytest.approx([0.9] * 8, abs=0.01)


def written(source, images="images"):
    """Return the probabilities that the command writes."""
    out = f"{Path(source).name}.csv"
    assert (
        main(["predict", f"--from={source}", f"--data.path={images}", "--model.outputs=probabilities", f"--out={out}"])
        == 0
    )
    with Path(out).open(newline="") as file:
        return {
            row["path"]: {k[2:-1]: float(v) for k, v in row.items() if k[:2] == "p("} for row in csv.DictReader(file)
        }


@pytest.mark.slow
def test_python_the_command_the_folder_and_transformers_give_the_same_probabilities():
    from transformers import pipeline

    write_pictures("images")
    assert main(["fit", *folder_run("images", *TIMMS, "--name=run")]) == 0
    model, expected = lt.load("runs/run"), written("runs/run")
    assert model.temperature != 1
    lt.export("runs/run", "folder")
    paths = list(map(Path, expected))
    for found in (model.predict(paths), lt.load("folder").predict(map(Image.open, paths))):
        assert [each.probabilities for each in found] == [pytest.approx(row, abs=1e-5) for row in expected.values()]
    assert list(written("folder").values()) == [pytest.approx(row, abs=1e-5) for row in expected.values()]

    small = Image.open(paths[0]).crop((0, 0, 16, 16))  # which max_side leaves alone
    label, probability, ranked = model.predict(small)
    assert (label, probability) == next(iter(ranked.items()))
    theirs = pipeline("image-classification", model="folder")(small)
    assert {each["label"]: each["score"] for each in theirs} == pytest.approx(ranked, abs=1e-5)
    assert f"**{lt.validate('runs/run')['val/top1']:.3f}**" in Path("folder/README.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [["--model.flip_average=true"], ["--model.criterion=arcface"], ["--model.criterion=binary"]]
)
def test_bare_weights_stand_in_for_their_run(more):
    images = sorted(write_pictures("images").rglob("0.png"))
    assert main(["fit", *folder_run("images", *more, "--name=run", stages="[{epochs: 1, lr: 0.05}]")]) == 0
    lt.export("runs/run", "model.safetensors")
    found, expected = (lt.load(source).predict(images) for source in ("model.safetensors", "runs/run"))
    assert [each.probabilities for each in found] == [pytest.approx(each.probabilities) for each in expected]


def test_a_pil_image_is_read_as_its_file_is():
    torch.manual_seed(0)
    model = lt.VisionTask(
        "small16", network_args={"width": 4}, classes=["a", "b"], spec={"preprocessing": {"image_size": 8}}
    )
    noise = Image.effect_noise((12, 9), 60)
    turned = Image.Exif()
    turned[ExifTags.Base.Orientation] = 6
    paths = [Path(name) for name in ("turned.jpg", "cmyk.jpg", "alpha.png", "deep.png", "palette.gif")]
    noise.convert("RGB").save(paths[0], exif=turned)
    noise.convert("CMYK").save(paths[1])
    Image.merge("LA", [noise, noise.rotate(90)]).save(paths[2])
    noise.convert("I").point(lambda level: 200 * level).convert("I;16").save(paths[3])
    noise.quantize(4).save(paths[4], transparency=1)
    by_path, opened = model.predict(paths), model.predict(map(Image.open, paths))
    assert len({each.probability for each in by_path}) == 5 and model.training and model.predict([]) == []
    assert [each.probabilities for each in opened] == [pytest.approx(each.probabilities) for each in by_path]


@pytest.mark.parametrize(
    ("image", "named"), [("missing.jpg", "missing.jpg"), (torch.zeros(3, 8, 8), "got a Tensor"), ([b""], "got a bytes")]
)
def test_what_is_no_image_is_named(image, named):
    with pytest.raises(lt.InputError, match=named):
        lt.VisionTask("small16", classes=["a", "b"]).predict(image)


def test_an_exported_program_is_not_run():
    Path("model.onnx").touch()
    Path("model.json").write_text(json.dumps({"task": "VisionTask"}))
    with pytest.raises(lt.InputError, match=r"export that as model\.safetensors"):
        lt.load("model.onnx")


def test_a_class_name_stays_text_in_the_card():
    config = {"architecture": "resnet18", "label_names": ["<b>a|\nb</b>", "[c](d)"]}
    validation = {
        "counts": torch.tensor([[0, 0, 3], [1, 0, 1]]),
        "class_scores": torch.tensor([[3, 0.75, 1, 0.86], [1, 0, 0, 0]]),
    }
    card = model_card(config, (8, 8), 1000, validation, is_binary=False)
    assert "**0.750**" in card and r"| \<b\>a\| b\<\/b\> | 3 |" in card and r"| \[c\]\(d\) | 1 |" in card
