"""Networks, criteria, optimisers and other people's weights."""

import copy
import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from benchmarks.short_runs.inputs import COLOURS, write_pictures
from benchmarks.short_runs.results import assert_identical, weights_differ
from lightning_tasks import InputError, VisionTask
from lightning_tasks.callbacks import EMA, Stages
from lightning_tasks.core.console import is_first_process
from lightning_tasks.datamodules import VisionDataModule
from lightning_tasks.runtime import ranks
from lightning_tasks.runtime.hooks import connect
from lightning_tasks.vision.losses import create_criterion
from lightning_tasks.vision.network import plain_weights, standardize_convolutions
from tests.processes import Job
from tests.support import quiet_trainer
from tests.vision.support import TENSORS, reference_loader, reference_network

TINY = {"name": "small16", "network_args": {"width": 4}}


def pictures(**settings):
    return VisionDataModule(write_pictures("pictures"), **{"batch_size": 4, "image_size": 8} | settings)


def copy_of(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def test_default_arguments_and_a_plain_trainer_are_enough():
    task = VisionTask()
    assert task(torch.zeros(2, 3, 32, 32)).shape == (2, 1000)
    quiet_trainer(fast_dev_run=True).fit(task, VisionDataModule())
    assert (
        task.eval()(torch.zeros(2, 1, 28, 28, dtype=torch.uint8)).shape == (2, 10) and task.classes[9] == "Ankle boot"
    )


def test_the_initialisation_has_the_originals_spread():
    network = VisionTask("small32", init_gamma=1.72, num_classes=300).network
    assert float(network[-6].weight.detach().std()) == pytest.approx(1.72 / math.sqrt(128 * 9), rel=0.02)
    assert float(network[-1].weight.detach().abs().max()) == pytest.approx(0.1, rel=0.01) and not network[-1].bias.any()


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(3, 4, 3, padding=1, padding_mode="circular"), timm.layers.Conv2dSame(3, 4, 3, 2)]
)
def test_standardising_keeps_a_convolutions_padding(layer):
    plain, network, images = nn.Sequential(layer), nn.Sequential(copy.deepcopy(layer)), torch.rand(1, 3, 6, 6)
    standardize_convolutions(network)
    plain.load_state_dict(plain_weights(network))
    assert_close(network(images), plain(images))
    assert_close(layer.weight.var(dim=(1, 2, 3), correction=0), torch.ones(4), atol=1e-2, rtol=0)


@pytest.mark.parametrize("form", ["original", "ddp", "legacy", "safetensors"])
def test_other_peoples_weights_load_strictly_and_are_not_initialised_over(form, capsys):
    theirs = timm.create_model("test_resnet", num_classes=3).eval()
    state, path = theirs.state_dict(), "model.safetensors" if form == "safetensors" else "model.chpn"
    if form == "original":  # whose library calls the head last_linear, and counts no batches
        state = {key.replace("fc.", "last_linear."): value for key, value in state.items() if value.dim()}
        torch.save({"epoch": 4, "state_dict": state}, path)
    elif form == "safetensors":
        save_file(state, path)
    else:
        torch.save({f"module.{k}": v for k, v in state.items()}, path, _use_new_zipfile_serialization=form == "ddp")
    if form == "legacy" and torch.__version__ >= "2.16":
        with pytest.raises(InputError, match=r"model\.chpn: has the format from before PyTorch 1\.6"):
            VisionTask("test_resnet", init_from=path)
        return
    task, images = VisionTask("test_resnet", init_from=path, init_gamma=1.72).eval(), torch.rand(2, 3, 32, 32)
    connect(task, pictures(), "fit")
    assert_close(task(images), theirs(images), atol=1e-5, rtol=1e-4)
    assert "replaced" not in capsys.readouterr().out
    with pytest.raises(InputError, match=rf"{path}: does not fit resnet10t \(.* more\). Give the model"):
        VisionTask("resnet10t", init_from=path)


def test_a_new_class_count_replaces_the_head_and_says_so_but_not_for_evaluation(capsys):
    torch.save(reference_network().state_dict(), "seven.pt")
    task = VisionTask(network=reference_network(), init_from="seven.pt")
    with pytest.raises(InputError, match="for 7 classes, and the data has 3"):
        connect(task, pictures(), "validate")
    connect(task, pictures(), "fit")
    assert "The head was for 7 other classes, and is replaced by a new one for 3." in capsys.readouterr().out
    assert task.network[8].weight.shape == (3, 8) and torch.equal(task.network[0].weight, TENSORS["run.init.0.weight"])


@pytest.mark.parametrize("content", [{"epoch": 3}, {"state_dict": {"a": 1}}, [1], {"w": Path()}])
def test_a_file_without_weights_is_named(content):
    torch.save(content, "odd.pt")
    with pytest.raises(InputError, match=r"odd\.pt: holds"):
        VisionTask(**TINY, init_from="odd.pt")


def test_the_originals_optimiser_state_carries_on():
    def step(network, optimizer, index):
        optimizer.zero_grad()
        F.cross_entropy(network(TENSORS["run.x"][index]), TENSORS["run.y"][index]).backward()
        optimizer.step()

    theirs = reference_network()
    optimizer = torch.optim.SGD(theirs.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    step(theirs, optimizer, 5)
    torch.save({"epoch": 0, "state_dict": theirs.state_dict(), "optimizer": optimizer.state_dict()}, "model.chpn")
    step(theirs, optimizer, 0)
    settings = {"init_from": "model.chpn", "init_optimizer": True, "momentum": 0.9}
    task = VisionTask(network=reference_network(), **settings)
    quiet_trainer(max_steps=1).fit(task, reference_loader())
    assert_close(task.network.state_dict(), theirs.state_dict())
    for other in ({"optimizer": "adam"}, {"filter_from_wd": []}):
        with pytest.raises(InputError, match="its optimiser state is of another kind, or for other weights"):
            VisionTask(network=reference_network(), **settings | other).configure_optimizers()


def test_a_frozen_backbone_keeps_its_statistics_until_a_stage_thaws_it():
    def backbone_after(epochs):
        torch.manual_seed(0)
        task = VisionTask(**TINY, backbone_lr_scale=0.1, filter_from_wd=[])
        connect(task, pictures(), "fit")
        before = copy_of(task)
        stages = Stages([{"epochs": 2, "lr": 0.2, "model": {"freeze_backbone": True}}, {"epochs": 1, "model": {}}])
        trainer = quiet_trainer(max_epochs=epochs, callbacks=[stages])
        trainer.fit(task, pictures())
        rates = {group["name"]: group["lr"] for group in trainer.optimizers[0].param_groups}
        assert rates == pytest.approx(
            {"decay": 0.2, "no_decay": 0.2, "backbone_decay": 0.02, "backbone_no_decay": 0.02}
        )
        return [name for name, value in task.state_dict().items() if torch.equal(value, before[name])]

    assert len(backbone_after(2)) == 36 and backbone_after(3) == []


def test_accumulation_equals_the_larger_batch_and_ends_with_its_epoch():
    def train(batch_size, accumulate):
        torch.manual_seed(0)
        task = VisionTask(network=nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), lr=0.01)
        trainer = quiet_trainer(max_epochs=2, accumulate_grad_batches=accumulate, limit_val_batches=0)
        trainer.fit(
            task, pictures(batch_size=batch_size, val_fraction=0, min_area=1, aspect_range=(1.25, 1.25), flip_prob=0)
        )
        return task.state_dict(), trainer.global_step

    assert_close(train(3, 3), train(9, 1))


@pytest.mark.parametrize("optimizer", ["AdamW", "lamb", "torch.optim.RMSprop", torch.optim.Adagrad])
def test_any_optimiser(optimizer):
    task = VisionTask(network=reference_network(), optimizer=optimizer, lr=0.01, momentum=0.9)
    trainer = quiet_trainer(max_steps=2)
    trainer.fit(task, reference_loader())
    name = getattr(optimizer, "__name__", optimizer).rpartition(".")[2]
    assert type(trainer.optimizers[0]).__name__.lower() == name.lower()
    assert weights_differ(task.network.state_dict(), reference_network().state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("criterion", ["cross_entropy", "binary", "arcface", "cosface", "sphereface", "adacos", "own"])
def test_each_criterion_learns_with_mixing_and_is_scored_on_classes(criterion, precision):
    torch.manual_seed(0)
    settings = {"criterion": criterion, "criterion_args": {"embedding_size": 6} if criterion[0] in "acs" else None}
    if criterion in ("cross_entropy", "own"):
        settings = {"criterion": nn.BCEWithLogitsLoss(), "one_hot_targets": True} if criterion == "own" else {}
    network = nn.Sequential(nn.Conv2d(3, 6, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3))
    task = VisionTask(network=network, optimizer="adam", lr=0.03, mixup_alpha=0.2, cutmix_alpha=1, **settings)
    trainer = quiet_trainer(max_epochs=10, precision=precision, check_val_every_n_epoch=10)
    trainer.fit(task, pictures(val_fraction=0.3))
    assert trainer.callback_metrics["val/top1"] == trainer.callback_metrics["val/top5"] == 1


def test_the_binary_criterion_ignores_smoothing():
    criterion = create_criterion("binary", {})
    criterion.smoothing = 0.3
    expected = F.binary_cross_entropy_with_logits(TENSORS["ce.logits"], torch.eye(7)[TENSORS["ce.labels"]])
    assert_close(criterion(TENSORS["ce.logits"], TENSORS["ce.labels"]), expected)


def train_with_margin(world_size):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.PReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 5))
    task = VisionTask(
        network=network, criterion="adacos", criterion_args={"embedding_size": 5}, classes=sorted(COLOURS)
    )
    before, ema = copy_of(task), EMA(0.5)
    plain = {"min_area": 1, "aspect_range": (1.25, 1.25), "flip_prob": 0}
    data = VisionDataModule("pictures", batch_size=4 // world_size, image_size=8, **plain)
    ddp = {"devices": world_size, "strategy": "ddp"} if world_size > 1 else {}
    quiet_trainer(max_epochs=1, callbacks=[ema], **ddp).fit(task, data)
    average = ema.averaged_state_dict(task)
    for name in ("criterion.weight", "criterion.scale", "network.1.weight"):
        assert not torch.equal(average[name], before[name]) and not torch.equal(average[name], task.state_dict()[name])
    states = ranks.gather(task.state_dict())
    assert_identical(states[0], states[-1])
    if is_first_process():
        torch.save(states[0], f"on-{world_size}.pt")


@pytest.mark.slow
def test_a_criterions_state_and_a_lone_slope_are_trained_averaged_and_the_same_on_two_ranks():
    write_pictures("pictures")
    train_with_margin(1)
    Job(train_with_margin, 2, ranks=2).finish()
    assert_close(torch.load("on-2.pt"), torch.load("on-1.pt"), atol=1e-5, rtol=1e-4)  # sums in another order


def test_a_training_step_reads_nothing_from_the_device(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # which does not know this device
    task = VisionTask(**TINY, num_classes=5, mixup_alpha=0.2, cutmix_alpha=1, mix_prob=1, criterion="adacos").to("meta")
    task.trainer = quiet_trainer()
    for index in range(1, 5):  # a meta tensor has no values to read
        batch = (
            torch.empty(4, 3, 8, 8, dtype=torch.uint8, device="meta"),
            torch.empty(4, dtype=torch.int64, device="meta"),
        )
        task.training_step(batch, index).backward()
    assert task.criterion.weight.grad.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_on_a_gpu(precision):
    trainer = quiet_trainer(accelerator="cuda", devices=1, precision=precision, max_epochs=2, callbacks=[EMA(0.5)])
    trainer.fit(VisionTask("small16", momentum=0.9, cutmix_alpha=1), VisionDataModule(min_area=1))
    assert trainer.callback_metrics["val/top1"] > 0.5
