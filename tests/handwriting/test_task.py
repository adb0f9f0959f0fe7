import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_tasks as lt
from benchmarks.short_runs.inputs import WORDS, item, write_bank
from benchmarks.short_runs.results import checkpoint_of, metric_lines
from lightning_tasks import HandwritingTask
from lightning_tasks.datamodules import HandwritingDataModule
from lightning_tasks.datamodules.handwriting.tokens import PAD, WORD
from tests.handwriting.support import quick_handwriting
from tests.support import quiet_trainer

pytestmark = pytest.mark.slow
SMALL = {"num_layers": 1, "width": 16, "max_length": 200, "max_text_length": 8}
ORIGINAL = {"monotonic": False, "reader": False}


def inputs(length=12):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(522, (3, length), generator=generator), torch.randint(72, (3, 8), generator=generator)


@pytest.mark.parametrize(("settings", "count"), [({}, 438_144), ({"num_layers": 5, "max_length": 1050}, 476_096)])
def test_the_originals_parameter_counts(settings, count):
    assert sum(weight.numel() for weight in HandwritingTask(**settings, **ORIGINAL).parameters()) == count


@pytest.mark.parametrize("design", [{}, {"rotary": True}, {"monotonic": True}], ids=str)
def test_cached_keys_and_values_give_the_same_logits(design):
    network, (tokens, text) = HandwritingTask(**SMALL, **ORIGINAL | design, text_width=6).network, inputs()
    tokens[:, 6:8] = WORD
    caches = network.start(text, 12)
    stepwise = [network.advance(part, caches) for part in tokens.split([4, *[1] * 8], dim=1)]
    torch.testing.assert_close(torch.stack(stepwise, dim=1), network(tokens, text)[:, 3:])


def test_padding_does_not_change_the_loss():
    task, (tokens, text) = HandwritingTask(**SMALL, **ORIGINAL), inputs()
    padded = torch.nn.functional.pad(tokens, (0, 30), value=PAD)
    loss = task.training_step((tokens, text, tokens), 0)
    torch.testing.assert_close(task.training_step((padded, text, padded), 0), loss)


def test_a_copy_is_its_own():
    task = HandwritingTask(**SMALL)
    expected, copies = task(*inputs()), [copy.deepcopy(task), pickle.loads(pickle.dumps(task))]
    for weight in task.parameters():
        weight.data.zero_()
    assert all(torch.equal(twin(*inputs()), expected) for twin in copies)


def test_a_plain_trainer_learns_words_that_are_then_written_back():
    torch.manual_seed(0)
    bank = write_bank(words=["c", "o", "co", "oc"])
    task = HandwritingTask(
        **SMALL | ORIGINAL | {"width": 32}, rotary=True, optimizer="muon", lr_decay_every_n_steps=120
    )
    data = HandwritingDataModule(
        bank, write_bank("val.json", ["oo"]), batch_size=4, num_words=1, train_size=800, augment=False, seed=0
    )
    (trainer := quiet_trainer(max_steps=200)).fit(task, data)
    assert trainer.callback_metrics["train_eval/exact"] == 1 and task.alphabet == " co"
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.00333)
    for word in task.write("co oc o", greedy=True).words:
        expected = torch.tensor(item(word.text)["points"]).double()
        torch.testing.assert_close(
            torch.tensor(word.points - word.points[0]), expected - expected[0], atol=0.02, rtol=0
        )
    trainer.save_checkpoint("plain.ckpt")
    assert lt.load("plain.ckpt").write("co").svg() == task.write("co").svg()


@pytest.mark.figures
def test_a_run_scores_both_splits_and_draws(command):
    out = command("fit", *quick_handwriting("--model.sample_pictures=2", "--name=a", "--trainer.max_steps=11")).out
    lines = [line for line in metric_lines("runs/a") if "val/loss" in line]
    assert [line["step"] for line in lines] == [8, 11] and all("train_eval/loss" in line for line in lines)
    assert "figures/samples.png" in out and "figures/writing.png" in out
    events = EventAccumulator("runs/a/tensorboard", {"images": 0}).Reload()
    assert [picture.step for picture in events.Images("samples")] == [8, 11]
    assert checkpoint_of("runs/a")["hyper_parameters"]["spec"]["alphabet"] == list(" aceno")
    of_data = {key: value for key, value in checkpoint_of("runs/a").items() if "datamodule" in key.lower()}
    assert len(pickle.dumps([of_data, checkpoint_of("runs/a")["lightning_tasks"]["handwriting"]])) < 2000  # no ink

    Path("lines.txt").write_text("ace\n\nno one\n")
    command("predict", "--from=runs/a", "--data.path=lines.txt", "--out=drawn")
    assert ["no one" in path.read_text() for path in sorted(Path("drawn").glob("*.svg"))] == [False, True]
    Path("drawn/00001.svg").write_text("mine")
    error = command("predict", "--from=runs/a", "--data.path=lines.txt", "--out=drawn", expect=2).err
    assert "would overwrite" in error and Path("drawn/00001.svg").read_text() == "mine"
    assert 'write "aceno"' in out


def test_fine_tuning_extends_the_alphabet(command):
    command("fit", *quick_handwriting("--name=a"))
    items = [item(word) for word in WORDS] + [item("ab") | {"text": "äb"}]
    Path("more.json").write_text(json.dumps(items))
    options = ["--data.path=more.json", "--model.init_from=runs/a/checkpoints/best.ckpt", "--model.lr=1e-9"]
    options += ["--stages=null", "--trainer.max_steps=2"]
    command("fit", *quick_handwriting(*options, "--name=b"))
    before, after = lt.load("runs/a"), lt.load("runs/b")
    assert after.alphabet == before.alphabet + "bä"
    torch.testing.assert_close(after.network.transformer.wce.weight[:-2], before.network.transformer.wce.weight)
    assert after.write("äb").words[0].text == "äb"


@pytest.mark.parametrize("preset", ["handwriting-paper.yaml", "handwriting-laptop.yaml"])
def test_the_other_presets_start(command, preset):
    options = [f"--data.path={write_bank()}", "--data.batch_size=2", "--trainer.fast_dev_run=true"]
    assert "The fast_dev_run passed" in command("fit", "--config", preset, *options).out


def test_the_default_is_monotonic_with_a_reader_and_an_export_of_the_originals_design_keeps_it():
    shape = HandwritingTask(**SMALL).network.config
    assert shape.monotonic and shape.reader
    torch.save(HandwritingTask(**SMALL, **ORIGINAL).network.state_dict(), "original.pt")
    task = HandwritingTask(init_from="original.pt", width=32)
    assert not task.network.config.monotonic and task.network.reader is None
    assert "width" in task.unused_settings("fit") and "num_heads" not in task.unused_settings("fit")


def test_a_run_at_a_ruinous_rate_stops_and_a_lower_one_then_trains(command):
    fit = ["fit", *quick_handwriting("--name=a", "--stages=null", "--trainer.max_steps=24")]
    assert "diverged" in command(*fit, "--model.lr=10", expect=1).err
    command(*fit, "--model.lr=0.01")
    assert [line["val/loss"] for line in metric_lines("runs/a") if "val/loss" in line][-1] < 6.3  # a guess has ln 525
