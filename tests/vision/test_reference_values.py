"""Values made by running the original and its library. The tolerances are those that came with them."""

import json

import pytest
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.testing import assert_close

from lightning_tasks import VisionTask
from lightning_tasks.callbacks import EMA, StagedLR, Stages
from lightning_tasks.vision.losses import CrossEntropy, create_criterion, top_hits
from lightning_tasks.vision.network import standardize_convolutions
from tests.callbacks.staged import Counting, Sized
from tests.support import DATA, quiet_trainer
from tests.vision.support import TENSORS, VALUES, reference_loader, reference_network, tensors_below

RATES = json.loads((DATA / "vision/lr.json").read_text())


def our_stages(stages):
    return [{key.replace("lr_mode", "mode"): value for key, value in stage.items()} for stage in stages]


@pytest.mark.parametrize("name", RATES)
def test_rate_at_every_batch(name):
    case, module = RATES[name], Counting()
    lengths = [{"data": {"batches": batches}} for batches in case["batches_per_epoch"]]
    stages = Stages([stage | length for stage, length in zip(our_stages(case["stages"]), lengths, strict=True)])
    callbacks = [StagedLR(refresh_every_n_batches=case["change_every"]), stages]
    quiet_trainer(max_epochs=stages.epochs, callbacks=callbacks).fit(module, Sized())
    assert module.rates == pytest.approx(case["lr"], abs=1e-12, rel=0)


@pytest.mark.parametrize("index", range(3))
def test_weight_standardization(index):
    case, layer = tensors_below(f"ws{index}."), nn.Conv2d(**VALUES["ws"][index])
    layer.load_state_dict({name: case[name] for name in layer.state_dict()})
    standardize_convolutions(layer)
    output = layer(case["x"])
    output.square().mean().backward()
    assert_close(output, case["y"], atol=1e-5, rtol=1e-4)
    assert_close(layer.weight.grad, case["weight_grad"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("case", VALUES["ce"], ids=lambda case: "-".join(case["args"]) or "plain")
def test_cross_entropy(case):
    criterion = CrossEntropy(**{key: value for key, value in case["args"].items() if key != "smoothing"})
    criterion.smoothing = case["args"].get("smoothing", 0)
    for targets, expected in (("ce.labels", case["hard"]), ("ce.soft", case["soft"])):
        assert float(criterion(TENSORS["ce.logits"], TENSORS[targets])) == pytest.approx(expected, abs=1e-5)


def test_accuracy():
    percent = 100 * top_hits(TENSORS["ce.logits"], TENSORS["ce.labels"]) / 6
    assert percent.tolist() == pytest.approx(list(VALUES["accuracy_percent"].values()), abs=1e-5)


def margin_criterion(name):
    criterion = create_criterion(name, {"embedding_size": 5})
    assert criterion.outputs_for(7) == 5
    criterion.weight.data.copy_(TENSORS["head.weight"])
    return criterion.requires_grad_(False)


@pytest.mark.parametrize("name", VALUES["angular"])
def test_margin_losses_on_labels_and_on_rows(name):
    for targets in (TENSORS["ce.labels"], torch.eye(7)[TENSORS["ce.labels"]]):
        loss = margin_criterion(name)(TENSORS["head.embeddings"][0], targets)
        assert float(loss) == pytest.approx(VALUES["angular"][name], rel=1e-4)


def test_adacos_follows_training_and_not_validation():
    criterion = margin_criterion("adacos")
    criterion.smoothing = VALUES["adacos"]["smoothing"]
    for embeddings, call in zip(TENSORS["head.embeddings"], VALUES["adacos"]["calls"], strict=True):
        criterion.eval()(embeddings, TENSORS["ce.labels"])
        loss = criterion.train()(embeddings, TENSORS["ce.labels"])
        assert [float(loss), float(criterion.scale)] == pytest.approx([call["loss"], call["scale"]], rel=1e-4)


class Losses(Callback):
    def __init__(self):
        self.train, self.val = [], []

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.train.append(float(outputs["loss"]))

    def on_validation_end(self, trainer, module):
        self.val.append(float(trainer.callback_metrics["val/loss"]))


@pytest.mark.parametrize("name", VALUES["runs"])
def test_whole_training(name):
    run, config, losses = VALUES["runs"][name], VALUES["runs"][name]["config"], Losses()
    same = ("momentum", "weight_decay", "bn_momentum", "weight_standardization", "filter_from_wd")
    settings = {key: config[key] for key in same}
    task = VisionTask(network=reference_network(), label_smoothing=config["smoothing"], **settings)
    ema = EMA(config["ema_decay"], config["ema_every"], count_within_epoch=True)
    trainer = quiet_trainer(max_epochs=3, callbacks=[Stages(our_stages(config["stages"])), ema, losses])
    trainer.fit(task, reference_loader(), reference_loader("val_"))

    assert losses.train == pytest.approx(run["train_loss"], abs=1e-4)
    assert losses.val == pytest.approx(run["val_loss_ema"], abs=1e-4)
    exempt = {
        id(w) for group in trainer.optimizers[0].param_groups if not group["weight_decay"] for w in group["params"]
    }
    assert [key for key, weight in task.network.named_parameters() if id(weight) in exempt] == run["no_decay"]
    for kind, state in (("final", task.state_dict()), ("ema", ema.averaged_state_dict(task))):
        expected = {key: value for key, value in tensors_below(f"run.{name}.{kind}.").items() if value.dim()}
        assert len(expected) == 11
        assert_close({key: state[f"network.{key}"] for key in expected}, expected, atol=1e-4, rtol=0)
