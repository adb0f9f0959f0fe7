"""A user's way from a folder to predictions."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_tasks as lt
from benchmarks.short_runs.inputs import COLOURS, write_pictures
from benchmarks.short_runs.results import checkpoint_of, metric_lines
from lightning_tasks.core import errors
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.vision.plots import draw_confusion
from lightning_tasks.vision.tables import writing_table
from tests.processes import start_command
from tests.support import ROOT, quiet_trainer
from tests.vision.support import folder_run, write_idx

pytestmark = pytest.mark.slow
TWO_SIZES = "[{epochs: 2, lr: 0.05, data: {image_size: 12}}, {epochs: 8, data: {image_size: 16, batch_size: 12}}]"


def table(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def metrics(outcome):
    words = outcome.out.partition("  val/")[2].partition("\n\n")[0].partition("Appended")[0].split()
    return {name.removeprefix("val/"): float(value) for name, value in zip(words[::2], words[1::2], strict=True)}


@pytest.mark.figures
def test_from_a_folder_to_predictions_with_the_checkpoint_alone(command):
    more = ("--name=a", "--model.mixup_alpha=0.2", "--model.mix_prob=1", "--model.histograms=true")
    command("fit", *folder_run(write_pictures("pictures", 10), *more, stages=TWO_SIZES))
    assert lt.Run("runs/a").latest["val/top1"] == 1 and {"train/top1", "train/top5"} <= lt.Run("runs/a").latest.keys()
    drawn = {path.stem: Image.open(path).size for path in Path("runs/a/figures").iterdir()}
    assert drawn.keys() == {"batch-stage-1", "batch-stage-2", "confusion", "mistakes"}
    events = EventAccumulator("runs/a/tensorboard", {"histograms": 0}).Reload()
    assert len(events.Histograms("model/0.weight")) == 10 and "batch-stage-2" in events.Tags()["images"]

    shutil.move("runs/a/checkpoints/last.ckpt", "alone.ckpt")
    shutil.rmtree("pictures")
    for name in COLOURS:
        shutil.move(write_pictures("new", 1, size=(30, 50), seed=1) / name / "0.png", f"new/{name} 猫.PNG")
    for folder in list(Path("new").glob("*/")):
        shutil.rmtree(folder)
    assert "at 16 pixels" in command("predict", "--from=alone.ckpt", "--data.path=new", "--out=new/table.csv").out
    rows = table("new/table.csv")
    assert [(row["path"], row["label"]) for row in rows] == [(f"new/{name} 猫.PNG", name) for name in COLOURS]
    assert all(1 / 3 < float(row["probability"]) <= 1 for row in rows)
    command("predict", "--from=alone.ckpt", "--data.path=new/red 猫.PNG", "--out=new/table.csv")
    assert [row["label"] for row in table("new/table.csv")] == ["red"]


def test_a_checkpoint_is_evaluated_at_its_stages_size_unless_another_is_typed(command):
    write_pictures("pictures")
    Path("mine.yaml").write_text(command("fit", *folder_run("pictures", stages=TWO_SIZES), "--print_config").out)
    command("fit", "--config=mine.yaml", "--trainer.max_epochs=1")
    for source in ("--from=runs/mine", "--config=mine.yaml"):
        outcome = command("validate", source)
        assert "at 12 pixels" in outcome.out
        assert metrics(outcome)["loss"] == pytest.approx(lt.Run("runs/mine").latest["val/loss"], rel=1e-5)
    assert "at 20 pixels" in command("validate", "--from=runs/mine", "--data.image_size=20").out


def test_validation_counts_each_image_once_at_any_batch_size_and_on_two_ranks(command):
    write_pictures("set/train")
    write_pictures("set/val", 3, {"red": (120, 99, 99), "blue": COLOURS["blue"], "green": (99, 99, 120)}, seed=1)
    weighted = "--model.criterion_args={weight: [1, 2, 5]}"
    command("fit", *folder_run("set", "--name=a", weighted))
    scores = [metrics(command("validate", "--from=runs/a", f"--data.val_batch_size={size}")) for size in (9, 4)]
    start_command("validate", "--from=runs/a", "--data.val_batch_size=4", ranks=2).finish()
    last = json.loads(Path("runs/a/metrics.jsonl").read_text().splitlines()[-1])
    assert 0 < scores[0]["top1"] < 1 and scores[1] == pytest.approx(scores[0], rel=1e-5)
    assert {name: last[f"val/{name}"] for name in scores[0]} == pytest.approx(scores[0], rel=1e-5)
    results = checkpoint_of("runs/a", "best")["lightning_tasks"]["vision"]["last_validation"]
    assert results["counts"][:, 2].sum() == 9 and len(results["positions"]) == round(9 * (1 - scores[0]["top1"]))
    assert (results["pairs"][:, 0] != results["pairs"][:, 1]).all()


def test_with_ema_both_are_logged_the_raw_weights_resume_and_the_sanity_check_chooses_nothing(command):
    options = ["fit", *folder_run(write_pictures("pictures"), "--ema.decay=0.9", "--trainer.num_sanity_val_steps=2")]
    command(*options, "--name=a", "--trainer.max_epochs=1")
    saved = checkpoint_of("runs/a", "best")
    assert saved["global_step"] == 3 and [line["step"] for line in metric_lines("runs/a")] == [3, 3]
    assert not torch.equal(
        *(state["network.0.weight"] for state in (saved["state_dict"], saved["callbacks"]["EMA"]["weights"]))
    )
    for name in ("a", "unbroken"):
        command(*options, f"--name={name}")
    assert torch.equal(*(checkpoint_of(f"runs/{name}")["state_dict"]["network.0.weight"] for name in ("a", "unbroken")))
    latest = lt.Run("runs/a").latest
    assert {"val_live/top1", "val_live/top5"} <= latest.keys() and latest["val/loss"] != latest["val_live/loss"]
    live = command("validate", "--from=runs/a/checkpoints/last.ckpt", "--weights=live")
    assert metrics(live)["loss"] == pytest.approx(latest["val_live/loss"], rel=1e-5)


def test_the_logged_rate_and_samples_are_those_of_training(command):
    options = folder_run(write_pictures("pictures"), "--name=a", stages="[{epochs: 2, lr: [0, 0.06]}]")
    command("fit", *options, "--trainer.log_every_n_steps=1")
    lines = [line for line in metric_lines("runs/a") if "train/lr" in line]
    assert [line["train/lr"] for line in lines] == pytest.approx([0, 0.01, 0.02, 0.03, 0.04, 0.05])
    assert [line["samples"] for line in lines] == [4, 8, 12, 16, 20, 24]


def test_a_stage_without_a_size_has_the_default_after_a_resume_too(command):
    stages = "--stages=[{epochs: 1, lr: 0.05, data: {image_size: 8}}, {epochs: 1, data: {}}]"
    options = ["fit", "--config=vision.yaml", "--model.network_args={width: 4}", "--data.image_size=null", stages]
    options += ["--trainer.limit_train_batches=1", "--trainer.limit_val_batches=1", "--name=a"]
    command(*options, "--trainer.max_epochs=1")
    command(*options, "--model.weight_decay=0.25")
    assert checkpoint_of("runs/a")["hyper_parameters"]["spec"]["preprocessing"]["image_size"] == 28
    assert checkpoint_of("runs/a")["optimizer_states"][0]["param_groups"][0]["weight_decay"] == 0.25


@pytest.mark.parametrize("criterion", ["cross_entropy", "arcface"])
def test_our_checkpoint_brings_its_architecture_and_other_classes_get_a_new_head(command, criterion):
    own = (f"--model.criterion={criterion}", "--model.weight_standardization=true", "--model.std=[0.4]")
    command("fit", *folder_run(write_pictures("pictures"), "--name=a", *own))
    shutil.copy("runs/a/checkpoints/last.ckpt", "start.ckpt")
    options = ["--config=vision-finetune.yaml", "--model.init_from=start.ckpt", "--data.batch_size=4"]
    outcome = command("validate", *options, "--data.path=pictures", "--data.val_fraction=0.1")
    assert metrics(outcome)["loss"] == pytest.approx(lt.Run("runs/a").latest["val/loss"], rel=1e-5)

    write_pictures("other", classes={"x": (40, 40, 40), "y": (99, 99, 99), "z": (200, 200, 200)})
    options = ["fit", *options, "--data.path=other", "--name=b"]
    assert "is replaced by a new one for 3" in command(*options, "--trainer.max_epochs=1").out
    Path("start.ckpt").unlink()
    assert "replaced" not in command(*options, "--trainer.max_epochs=3").out
    assert lt.load("runs/b").classes == ["x", "y", "z"] and lt.load("runs/b").normalize.std == [0.4] * 3
    write_pictures("other", classes={"new": (40, 40, 200)})
    assert "has the class new, which the model does not" in command(*options, "--ckpt_path=last", expect=2).err


def test_any_module_and_any_loss_from_a_config(command):
    own = ["--model.network=tests.vision.support.reference_network", "--model.label_smoothing=0"]
    own += ["--model.criterion={class_path: torch.nn.MultiMarginLoss}", "--name=a"]
    options = folder_run(write_pictures("pictures"), "--model.network_args=null", *own)
    command("fit", *options, "--trainer.max_epochs=1")
    assert "Resuming" in command("fit", *options).out
    assert "not trusted to import code" in command("predict", "--from=runs/a", expect=2).err
    command("predict", *options)
    assert len(table("runs/a/predictions.csv")) == 18


@pytest.mark.parametrize("key", ["network", "criterion", "optimizer"])
def test_a_checkpoint_cannot_have_code_imported(command, key, monkeypatch):
    command("fit", *folder_run(write_pictures("pictures"), "--name=a", "--trainer.max_steps=1"))
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(Path.cwd())
    saved = checkpoint_of("runs/a")
    saved["lightning_tasks"]["config"]["model"]["init_args"][key] = saved["hyper_parameters"][key] = "planted.Thing"
    torch.save(saved, "edited.ckpt")
    command("validate", "--from=edited.ckpt", expect=0 if key == "optimizer" else 2)
    assert not Path("imported").exists()


@pytest.mark.figures
def test_a_plain_trainers_checkpoint_loads_with_any_class_names(command):
    classes = {"a: [b]": COLOURS["red"], "$x^$": COLOURS["blue"], "=1+1": COLOURS["green"]}
    task, data = (
        lt.VisionTask("small16"),
        VisionDataModule(write_pictures("set", classes=classes), batch_size=4, image_size=8),
    )
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(task, data)
    trainer.save_checkpoint("plain.ckpt")
    assert lt.load("plain.ckpt").classes == lt.VisionTask.load_from_checkpoint("plain.ckpt").classes == sorted(classes)
    assert "at 8 pixels" in command("predict", "--from=plain.ckpt", "--data.path=set", "--out=out.csv").out
    assert len(task.draw_figures(data, Path("figures"))) == 2


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.name=resnet81", "model.name: no model is called resnet81. Did you mean"),
        ("--model.name=resnet18.a9", "Did you mean resnet18."),
        ("--model.pretrained=true", "model.pretrained: small32 has no pretrained weights"),
        ("--model.network_args={depth: 3}", "model.network_args: small32 cannot be built"),
        ("--model.optimizer=adamm", "model.optimizer: no optimiser is called adamm. Did you mean"),
        ("--model.optimizer_args={betas: [0.9, 0.9]}", "model.optimizer_args: the optimiser cannot be built"),
        ("--model.criterion_args={weight: [1, 2]}", "model.criterion_args.weight: has 2 numbers; give 3"),
        ("--model.mean=[1, 2]", "model.mean: got 2 numbers"),
        ("--model.num_classes=2", "model.num_classes: is 2, and the data has 3"),
        ("--data.image_size=2", "data.image_size: small32 cannot take 2 pixels"),
        ("--data.batch_size=99", "data.batch_size: 99 is more than the 15 samples"),
        ("--stages=[{epochs: 1}, {epochs: 1, data: {min_area: 2}}]", "stages[1].data.min_area: got 2"),
        ("--stages=[{epochs: 1}, {epochs: 1, data: {path: absent}}]", "stages[1].data.path: "),
        ("--stages=[{epochs: 1, data: {batch_size: 99}}]", "stages[0].data.batch_size: 99 is more"),
        ("--stages=[{epochs: 1, model: {name: x}}]", "stages[0].model.name: a stage cannot set this"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(command, option, message):
    assert message in command("fit", *folder_run(write_pictures("pictures"), option), expect=2).err
    assert not Path("runs").exists()


def test_divergence_ends_the_run(command):
    options = folder_run(write_pictures("pictures"), "--trainer.log_every_n_steps=1", stages="[{epochs: 9, lr: 1e30}]")
    assert "Training diverged" in command("fit", *options, expect=1).err


def test_a_missing_extra_is_one_line(command, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None if name == "timm" else name)
    assert "needs timm. In a clone of lightning-tasks, run: pip install '.[vision]'" in (
        command("fit", "--config=vision.yaml", expect=2).err
    )


@given(st.lists(st.text(st.characters(exclude_categories=["Cs"], min_codepoint=1), min_size=1, max_size=8), min_size=1))
def test_names_stay_text_in_the_table(tmp_path_factory, names):
    path, names = tmp_path_factory.mktemp("table") / "out.csv", [*names, "=1+1", "-7", "@a"]
    with writing_table(path) as append:
        append({"path": names, "label": names, "probability": torch.ones(len(names))})
    for name, row in zip(names, table(path), strict=True):
        assert row["path"] in (name, f"./{name}") and row["label"] in (name, f"'{name}")
        assert row["label"][0] not in "=@" and row["path"][0] not in "=@"
    assert table(path)[-2]["label"] == "-7"


def test_of_many_classes_the_most_confused_are_drawn():
    counts = torch.tensor([[label, label, 5] for label in range(1000)] + [[700, 3, 9]])
    with Image.open(draw_confusion(counts, [f"n{label}" for label in range(1000)], Path("many.png"))) as picture:
        assert max(picture.size) < 1400


@pytest.mark.download
def test_untouched_pretrained_weights_give_timms_predictions(command):
    with Image.open(ROOT / "docs/images/positions.png") as picture:
        Path("photos").mkdir()
        for index, box in enumerate([(0, 60, 500, 400), (300, 100, 560, 800), (0, 0, 150, 120)]):
            picture.convert("RGB").crop(box).save(f"photos/{index}.jpg")
    command("predict", "--config=vision-finetune.yaml", "--data.path=photos", "--out=out.csv")
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=network))
    with torch.no_grad():
        expected = network(torch.stack([transform(Image.open(row["path"])) for row in table("out.csv")])).softmax(1)
    names = [timm.data.ImageNetInfo().index_to_description(index) for index in expected.argmax(1).tolist()]
    assert [row["label"] for row in table("out.csv")] == names
    # torch's resize and Pillow's round some pixels one level apart.
    np.testing.assert_allclose([float(row["probability"]) for row in table("out.csv")], expected.amax(1), atol=2e-3)


@pytest.mark.download
def test_fine_tuning_a_pretrained_network(command):
    # Real pictures: batch statistics would take away all that tells flat colours apart.
    images, labels = next(iter(VisionDataModule(val_batch_size=400).val_dataloader()))
    for label in (1, 7, 8):
        Path(f"pictures/{label}").mkdir(parents=True)
        for index, image in enumerate(images[labels == label][:20]):
            Image.fromarray(image[0].numpy()).save(f"pictures/{label}/{index}.jpg")
    options = ["--config=vision-finetune.yaml", "--data.path=pictures", "--name=a"]
    outcome = command("fit", *options, "--data.image_size=96")
    assert "was for 1,000 other classes" in outcome.out and lt.Run("runs/a").latest["val/top1"] == 1
    task = lt.load("runs/a")
    assert task.normalize.mean == [0.485, 0.456, 0.406] and not task.config.pretrained
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert (task.network.conv1.weight - pretrained.conv1.weight).abs().max() < 0.02
    untouched = lt.VisionTask("resnet18.a1_in1k", pretrained=True, init_gamma=1.72)
    assert torch.equal(untouched.network.conv1.weight, pretrained.conv1.weight)


def test_new_data_is_scored_whole_and_without_the_runs_cache(command):
    command("fit", *folder_run(write_pictures("pictures"), "--data.cache_path=cache", "--name=a"))
    shutil.rmtree("cache")
    assert "12 images from new" in command("test", "--from=runs/a", f"--data.path={write_pictures('new', 4)}").out
    assert "3 held-out" in command("validate", "--from=runs/a", "--data.path=pictures", "--data.cache_path=null").out
    assert not Path("cache").exists()


def test_a_class_called_train_and_a_run_among_the_classes(command, monkeypatch):
    monkeypatch.chdir(write_pictures("pictures", classes={"bus": (0, 0, 0), "train": (200, 200, 200)}))
    for name in ("a", "b"):
        assert "2 classes" in command("fit", *folder_run(".", f"--name={name}")).out


def test_an_export_is_read_back_with_its_classes_and_statistics(command):
    command("fit", *folder_run(write_pictures("pictures"), "--model.mean=[0.3]", "--name=a"))
    command("export", "--from=runs/a", "--out=m.safetensors")
    other = write_pictures("other", classes=dict.fromkeys(("ant", "bee", "cow"), (90, 90, 90)))
    assert "is replaced" in command("fit", *folder_run(other, "--model.init_from=m.safetensors", "--name=b")).out
    assert lt.load("runs/b").normalize.mean == lt.VisionTask(init_from="runs/a").normalize.mean == [0.3] * 3
    assert "another network" in command("export", "--from=runs/b", "--out=m.pt2", expect=2).err


def test_lbfgs_and_a_batch_of_one(command):
    lbfgs = ["--model.optimizer=lbfgs", "--model.optimizer_args={max_iter: 2}", "--trainer.max_steps=1"]
    command("fit", *folder_run(write_pictures("pictures"), *lbfgs))
    options = folder_run("pictures", "--model.name=test_resnet", "--model.network_args=null", "--data.batch_size=1")
    assert "data.batch_size: leaves batch norm" in command("fit", *options, expect=2).err


def test_too_few_names_for_idx_labels(command):
    write_idx("idx/train-images-idx3-ubyte", np.random.default_rng(0).integers(0, 255, (12, 8, 8)))
    write_idx("idx/train-labels-idx1-ubyte", np.arange(12) % 3)
    Path("idx/classes.txt").write_text("a\nb\n")
    assert "classes.txt names 2 classes" in command("fit", *folder_run("idx"), expect=2).err


def test_an_optimiser_for_sparse_gradients_is_refused(command):
    for name in ("sparseadam", "torch.optim.SparseAdam", "adahessian", "fusedlamb"):
        assert "Give adam" in command("fit", "--config=vision.yaml", f"--model.optimizer={name}", expect=2).err
