"""Sampling, policies and rates; several labels; the probe; what an evaluation tells; and timm's folder."""

import csv
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import timm
import timm.optim
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import LightningDataModule, Trainer
from PIL import Image
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset

import lightning_tasks as lt
from benchmarks.short_runs.inputs import COLOURS, write_pictures
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.datamodules.vision.augmentation import sheared
from lightning_tasks.datamodules.vision.batches import Sampling
from lightning_tasks.datamodules.vision.config import VisionDataConfig
from lightning_tasks.datamodules.vision.spec import VisionRequirements, VisionSpec
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.runtime.loader import Slot
from lightning_tasks.vision.metrics import Outcomes, calibrated, left_out_scores, mistakes_in, summary_of
from lightning_tasks.vision.network import expectations_of
from tests.vision.support import folder_run

SMALL = {"model.name": "small16", "model.pretrained": False, "model.network_args": {"width": 4}, "data.image_size": 8}


def table(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


@given(st.integers(1, 50), st.integers(1, 4))
def test_repeats_keep_the_epochs_length(count, repeats):
    order = Sampling(VisionDataConfig(repeats=repeats), 0).order(count, Slot(0, 0, 0, 1), None)
    assert len(order) == count and np.bincount(order).max() <= repeats
    assert len(set(order)) == count // (2 * repeats) * 2 + min(count % (2 * repeats), 2)
    assert all(order[0:-1:2] != order[1::2])  # an image is not mixed with itself


def test_balanced_sampling_and_weights_even_the_classes_out():
    labels = np.repeat([0, 1, 2], [9000, 900, 100])
    drawn = labels[Sampling(VisionDataConfig(balanced=True), 0).order(len(labels), Slot(0, 0, 0, 1), lambda: labels)]
    assert np.bincount(drawn) == pytest.approx([3333] * 3, rel=0.05)
    write_pictures("a", 6, {"x": COLOURS["red"]}), write_pictures("a", 2, {"y": COLOURS["blue"]})
    for criterion, weights in {"cross_entropy": [2 / 3, 2], "binary": [1 / 3, 3]}.items():
        task = lt.VisionTask("small16", criterion=criterion, criterion_args={"weight": "balanced"})
        connect(task, VisionDataModule("a", val_fraction=0, image_size=8), "fit")
        for each in (task, lt.VisionTask(**task.config.plain(), spec=task.spec.plain())):
            assert each.criterion.weight.tolist() == pytest.approx(weights, abs=1e-4)


@pytest.mark.parametrize("path", [None, "a"], ids=["grey", "colour"])
@pytest.mark.parametrize(
    "setting", [{"auto_augment": "trivial"}, {"auto_augment": "rand-m9-inc1"}, {"shift": 0.2}], ids=str
)
def test_an_augmentation_changes_images_and_depends_on_the_seed_alone(path, setting):
    def first(**more):
        data = VisionDataModule(path, batch_size=12, image_size=16, min_area=1, flip_prob=0, **more)
        return next(iter(data.train_dataloader()))[0]

    write_pictures("a")
    state, changed = torch.get_rng_state(), first(**setting)
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1), np.random.rand()
    assert torch.equal(changed, first(**setting)) and (changed != first()).flatten(1).any(dim=1).sum() >= 5


def test_a_wrong_policy_is_named():
    with pytest.raises(lt.InputError, match="auto_augment: got 'randaugment'"):
        VisionDataModule(auto_augment="randaugment")


@given(st.floats(-0.9, 0.9), st.booleans(), st.sampled_from([(), (3,)]))
def test_our_shear_is_timms_but_for_the_images_edge(factor, is_vertical, channels):
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(14, 20, *channels), dtype=np.uint8))
    theirs = timm.data.auto_augment.shear_y if is_vertical else timm.data.auto_augment.shear_x
    expected = np.asarray(theirs(picture, factor, resample=Image.Resampling.BILINEAR, fillcolor="#808080"), int)
    is_near_edge = np.asarray(sheared(Image.new("L", picture.size), factor, is_vertical)) % 128 > 0
    # Pillow's weights are floats, and ours 256ths.
    assert abs(expected - sheared(picture, factor, is_vertical))[~is_near_edge].max() <= 1 and is_near_edge.mean() < 0.1


def test_muon_takes_the_layers_between_the_first_and_the_head():
    task = lt.VisionTask("quick24", optimizer="Muon_AdamW", filter_from_wd=[], num_classes=3)
    names = {weight: name for name, weight in task.network.named_parameters()}
    groups = task.create_optimizer().param_groups
    assert [[names[w] for w in own["params"]] for own in groups if own["muon"]] == [
        [f"{layer}.weight" for layer in (3, 6, 10, 13, 17)]
    ]
    assert sum(len(own["params"]) for own in groups) == len(names)


@pytest.mark.parametrize("size", [(75, 110), (110, 61)])
@pytest.mark.parametrize(
    "settings",
    [
        {"crop_pct": 0.8, "interpolation": "bilinear"},
        {"crop_pct": 1.15},
        {"crop_pct": 0.9, "crop_mode": "squash"},
        {"crop_pct": 1.0, "crop_mode": "border"},
        {"crop_pct": 1.0, "crop_mode": "squash", "input_size": (3, 32, 24)},
        {"crop_pct": 0.9, "input_size": (3, 32, 24)},
    ],
)
def test_evaluation_has_the_very_pixels_that_timm_gives_those_weights(settings, size):
    Path("a/cat").mkdir(parents=True)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)).save("a/cat/b.jpg")
    network = torch.nn.Conv2d(3, 1, 1)
    network.pretrained_cfg = {"input_size": (3, 24, 24), "interpolation": "bicubic", "mean": (0.2, 0.4, 0.6)}
    network.pretrained_cfg |= {"std": (1, 1, 1)} | settings
    theirs = timm.data.create_transform(**network.pretrained_cfg, normalize=False)(Image.open("a/cat/b.jpg"))
    data = VisionDataModule("a", batch_size=1, val_fraction=0, re_prob=1)
    preprocessing = asdict(expectations_of(network, pretrained=True).preprocessing)
    data.data_spec("predict", VisionRequirements(VisionSpec(preprocessing=preprocessing)))
    assert torch.equal(next(iter(data.predict_dataloader()))[0][0], theirs)
    assert next(iter(data.train_dataloader()))[0][0].shape == theirs.shape


def test_layer_decay_gives_timms_rates():
    task = lt.VisionTask("test_vit", layer_decay=0.5, optimizer="adamw", lr=1, num_classes=3)
    theirs = timm.optim.param_groups_layer_decay(task.network, layer_decay=0.5)
    ours = task.create_optimizer().param_groups
    assert ours[0]["lr"] == 1 and len(ours) > 5
    assert {w: own["lr"] for own in ours for w in own["params"]} == {
        w: own["lr_scale"] for own in theirs for w in own["params"]
    }


def test_flip_averaging_applies_outside_training():
    task, images = lt.VisionTask("small16", flip_average=True, num_classes=3), torch.randn(2, 3, 8, 8)
    assert not torch.allclose(task(images), task(images.flip(-1)))
    assert torch.allclose(task.eval()(images), (task.network(images) + task.network(images.flip(-1))) / 2, atol=1e-6)


def test_an_export_averages_as_its_run_did():
    task, images = lt.VisionTask("test_resnet", flip_average=True, num_classes=3).eval(), torch.randn(2, 3, 16, 16)
    exportable = task.exportable()
    assert torch.allclose(exportable.module(images), task(images), atol=1e-6) and exportable.description["flip_average"]
    with pytest.raises(lt.InputError, match=r"--model\.flip_average false"):
        exportable.as_folder()


def test_only_the_built_in_images_are_mirrored_by_default():
    Path("a/x").mkdir(parents=True), Image.linear_gradient("L").rotate(90).resize((4, 4)).save("a/x/b.png")
    data = VisionDataModule("a", batch_size=1, val_fraction=0, image_size=4, min_area=1)
    rows = [data.train_dataloader().batches.make(Slot(epoch, 0, 0, 1))[0][0, 0, 0] for epoch in range(20)]
    assert all(row[0] < row[-1] for row in rows)
    augmentation = VisionDataModule().train_dataloader().batches.augmentation
    assert (augmentation.flip_prob, augmentation.min_area) == (0.5, 1)


@pytest.mark.parametrize(
    ("option", "reason"),
    [
        ("--data.re_count=5", "data.re_prob is 0"),
        ("--data.class_names=[a, b, c]", "the data names its classes itself"),
        ("--data.num_classes=7", "the data has another number of classes"),
        ("--data.group_column=patient", "the labels come from no table"),
        ("--data.crop_fraction=0.5", "data.full_crop is true"),
        ("--model.mix_prob=0.3", "model.mixup_alpha and cutmix_alpha are 0"),
    ],
)
def test_a_setting_without_effect_is_refused(option, reason, command):
    error = command("fit", *folder_run(write_pictures("a"), option), expect=2).err
    assert f"{option[2:].partition('=')[0]}: has no effect, as {reason}." in error


def test_another_architecture_than_that_of_the_weights_is_unused():
    source = lt.VisionTask("small16", num_classes=3)
    Path("a.json").write_text(json.dumps({"exported_by": "us", "task": "VisionTask"} | source.exportable().description))
    save_file({key: value.contiguous() for key, value in source.network.state_dict().items()}, "a.safetensors")
    unused = lt.VisionTask("small16", network_args={"width": 3}, init_from="a.safetensors").unused_settings("fit")
    assert unused["network_args"] == "the architecture comes from a.safetensors" and "name" not in unused


@pytest.mark.figures
def test_the_mistakes_are_drawn_from_the_data_and_a_checkpoint_has_no_image():
    images, labels = torch.randint(256, (6, 3, 8, 8), dtype=torch.uint8), torch.arange(6) % 3

    class Data(LightningDataModule):
        def val_dataloader(self):
            return DataLoader(TensorDataset(images, labels), batch_size=4)

    data = Data()
    task = lt.VisionTask("small16", num_classes=3).eval()
    Trainer(logger=False, enable_progress_bar=False, accelerator="cpu").validate(task, data, verbose=False)
    assert all(value.dim() <= 2 for value in task.training_state()["last_validation"].values())
    assert [path.name for path in task.draw_figures(data, Path())] == ["confusion.png", "mistakes.png"]

    chances = torch.tensor([[0.6, 0.4, 0], [0.7, 0.3, 0], [0, 0, 1], [0.1, 0.9, 0], [0, 1, 0], [0.8, 0.1, 0.1]])
    worst = mistakes_in(zip(images.split(4), labels.split(4), chances.split(4), strict=True))
    assert torch.equal(worst["images"], images[[3, 5, 1]]) and worst["pairs"].tolist() == [[0, 1], [2, 0], [1, 0]]


def test_each_classes_scores_by_hand():
    outcomes, chances = Outcomes(), torch.tensor([[0.9, 0.1, 0], [0.9, 0.1, 0], [0.3, 0.7, 0], [0.3, 0.7, 0]])
    outcomes.add(0, chances.log(), torch.tensor([0, 0, 0, 1]))
    metrics, found = summary_of(outcomes.gathered(lambda *_: [5, 6, 7, 8]), 3, None)
    assert found["class_scores"][:2].flatten().tolist() == pytest.approx([3, 1, 2 / 3, 0.8, 1, 0.5, 1, 2 / 3])
    assert metrics == pytest.approx({"balanced_accuracy": 5 / 6, "f1": 11 / 15, "calibration_error": 0.15})
    assert found["suspects"][0].tolist() == [7, 0, 1]

    outcomes.add(
        0, torch.tensor([[0.4, 0.9], [0.3, 0.8], [0.1, 0.2]]).logit(), torch.tensor([[1.0, 0], [1, 1], [0, 0]]), True
    )
    metrics, found = summary_of(calibrated(outcomes.gathered(lambda *_: [0, 1, 2]), 1), 2, None)
    assert metrics["map"] == pytest.approx(0.75) and found["thresholds"].tolist() == pytest.approx([0.2, 0.5])
    assert (
        found["suspects"][0].tolist() == [0, -1, 1]
        and summary_of(calibrated(outcomes.gathered(None), 1), 2, torch.ones(2))[0]["f1"] == 0
    )


def test_left_out_scores_do_not_know_an_images_own_label():
    draws = torch.Generator().manual_seed(0)
    labels = torch.arange(200) % 4
    features = torch.randn(4, 300, generator=draws)[labels] + 2 * torch.randn(200, 300, generator=draws)
    wrong = torch.where(torch.arange(200) < 10, (labels + 1) % 4, labels)
    assert torch.equal(left_out_scores(features, torch.eye(4)[wrong]).argmax(dim=1), labels)


@pytest.mark.slow
@pytest.mark.figures
def test_a_probe_sees_each_image_once_and_lists_a_wrong_label_first(command, monkeypatch):
    write_pictures("a", 10), Path("a/red/3.png").rename("a/blue/wrong.png")
    seen, embed = [], lt.VisionTask.embeddings
    monkeypatch.setattr(
        lt.VisionTask, "embeddings", lambda task, images: seen.append(len(images)) or embed(task, images)
    )
    settings = SMALL | {
        "data.path": "a",
        "data.batch_size": 4,
        "model.name": "test_vit",
        "model.network_args": {"img_size": 32, "num_classes": 0},  # without a head, as DINOv2 comes
        "data.image_size": 32,
    }
    run = lt.fit("vision-probe.yaml", settings | {"stages": "[{epochs: 10, lr: 0.01}]"})
    assert sum(seen) == 30 and (run.path / "figures/mistakes.png").exists()
    first, *rest = table(run.path / "all-doubtful-labels.csv")
    assert (first["path"], first["label"], first["suggested"], len(rest)) == ("a/blue/wrong.png", "blue", "red", 29)
    assert lt.validate(run.path)["val/loss"] == pytest.approx(run.best["val/loss"], rel=1e-4)

    lt.export(run.path, "for timm")
    model = timm.create_model("local-dir:for timm", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 50, 3), dtype=np.uint8)).save("b.png")
    (row,) = table(lt.predict(run.path, {"data.path": "b.png", "model.outputs": "probabilities"}))
    ours = [float(row[f"p({name})"]) for name in model.pretrained_cfg["label_names"]]
    assert model(prepare(Image.open("b.png"))[None]).softmax(1)[0].tolist() == pytest.approx(ours, abs=1e-4)
    (row,) = table(lt.predict(run.path, {"data.path": "b.png", "model.outputs": "embeddings"}))
    embedding = model.forward_head(model.forward_features(prepare(Image.open("b.png"))[None]), pre_logits=True)
    assert [float(cell) for cell in list(row.values())[1:]] == pytest.approx(embedding[0].tolist(), abs=1e-3)


@pytest.mark.slow
def test_an_evaluation_names_the_doubtful_image_also_past_a_bad_file(command, monkeypatch):
    write_pictures("a/train"), write_pictures("a/val", 3, seed=1), write_pictures("a/test", 3, seed=2)
    Path("a/test/red/1.png").rename("a/test/green/wrong.png")
    assert "Table:      runs/a/val-classes.csv" in command("fit", *folder_run("a", "--name=a")).out
    monkeypatch.setattr("lightning_tasks.datamodules.vision.formats.folders.CHECKED_FILES", 0)
    Path("a/test/green/0.png").write_bytes(b"")
    printed = command("test", "--from=runs/a", "--data.bad_files=skip").out
    assert "test/balanced_accuracy" in printed and "green 3 1.000 0.667 0.800" in " ".join(printed.split())
    assert list(table("runs/a/test-doubtful-labels.csv")[0].values())[:3] == ["a/test/green/wrong.png", "green", "red"]
    assert "for timm's own models" in command("export", "--from=runs/a", "--out=folder", expect=2).err


@pytest.mark.slow
def test_several_labels_from_training_to_predictions(command):
    Path("a").mkdir()
    rows, draws = {}, np.random.default_rng(0)
    for number in range(48):
        has = [number % 2, number // 2 % 2, number // 4 % 2]
        Image.fromarray((np.multiply(has, 200) + draws.integers(50, size=(8, 8, 3))).astype(np.uint8)).save(
            f"a/{number}.png"
        )
        rows[f"a/{number}.png"] = "|".join(
            sorted(name for name, own in zip(("red", "green", "blue"), has, strict=True) if own)
        )
    Path("a/labels.csv").write_text("file,tags\n" + "\n".join(f"{name},{tags}" for name, tags in rows.items()))
    options = folder_run(
        "a",
        "--name=a",
        "--data.val_fraction=0.3",
        "--data.batch_size=8",
        "--data.flip_prob=0.5",
        "--model.network_args={width: 8}",
        stages="[{epochs: 12, lr: [0.02, 0]}]",
    )
    assert "val/map 1" in command("fit", *options, "--model.optimizer=adam", "--checkpoint.monitor=val/map").out
    assert lt.validate("runs/a")["val/f1"] == 1
    assert {row["path"]: row["label"] for row in table(lt.predict("runs/a"))} == rows
    lt.export("runs/a", "a.safetensors")
    assert json.loads(Path("a.json").read_text())["thresholds"] == lt.load("runs/a").thresholds.tolist()
