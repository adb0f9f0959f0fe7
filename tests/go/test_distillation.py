"""A teacher: its outputs, where they are kept, its own positions, and the students that learn from them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import lightning_tasks as lt
from benchmarks.short_runs.commands import shortened
from benchmarks.short_runs.inputs import SAMPLE_FILES, TINY_TRANSFORMER, write_games
from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go import arrays as npz
from lightning_tasks.datamodules.go import rows, teaching
from lightning_tasks.go.distillation import StudentLoss
from lightning_tasks.go.original import SavedNetwork
from lightning_tasks.go.teacher import Teacher
from lightning_tasks.runtime.hooks import connect
from tests.go.support import EXPORT, V117, position_inputs
from tests.processes import start_command
from tests.support import as_options, quiet_trainer

TEACHER, OTHER = EXPORT / "trained-b2c16-swa/model.bin.gz", V117 / "import/v10/model.bin.gz"
KINDS = {
    "without optimistic policies": ("b1c6nbt", {"version": 11}),
    "with q-values": ("b1c6nbt-fson-bnh", {"version": 16}),
    "transformer": ("b4c256h4nbttflrs-fson-rsnh", TINY_TRANSFORMER),
}


def untrained(name):
    """A network, and the same as a teacher with all heads."""
    network = lt.GoTask(*KINDS[name]).network.eval()
    return network, Teacher(SavedNetwork(Path(name), network.config, network.state_dict(), "live"))


def loss_of(heads, network, teacher):
    inputs = position_inputs()
    columns = torch.ones(len(inputs.planes), npz.GLOBAL_TARGET_COLUMNS)
    return StudentLoss(network.arch, lt.GoConfig())(heads, inputs, teacher.lesson(inputs), columns)


def served(teacher=TEACHER, **settings):
    data = GoDataModule(**{"batch_size": 8, "val_fraction": 0, "seed": 0, "history_masking": False} | settings)
    connect(lt.GoTask(teacher=teacher), data, "fit")
    return data


@pytest.fixture
def asked(monkeypatch):
    """The number of rows in each request to a teacher."""
    counts, outputs_for = [], Teacher.outputs_for

    def counting(self, inputs):
        counts.append(len(inputs[npz.GLOBALS]))
        return outputs_for(self, inputs)

    monkeypatch.setattr(Teacher, "outputs_for", counting)
    return counts


@torch.no_grad()
def test_the_loss_is_zero_for_the_teacher_itself_and_sees_every_output():
    network, teacher = untrained("with q-values")
    main = network(*position_inputs())[0]
    total, metrics = loss_of([main, main], network, teacher)
    assert total.item() == pytest.approx(0, abs=1e-4) and metrics[-2] == metrics[-1] == len(main.value)
    for name, output in main._asdict().items():
        for channel in [output.shape[1] // 2] if name == "scorebelief" else range(output.shape[1]):
            moved = output.clone()
            moved[(slice(None), channel, *[slice(4)] * (output.ndim - 2))] += 3
            assert loss_of([main, main._replace(**{name: moved})], network, teacher)[0] > 2e-4, (name, channel)


@pytest.mark.parametrize("student", KINDS)
def test_any_teacher_reaches_every_weight_of_any_student(student):
    """Several ranks need a gradient for each."""
    network = untrained(student)[0].train()
    for teacher in [Teacher(TEACHER), *(untrained(name)[1] for name in KINDS)]:
        network.zero_grad()
        loss_of(network(*position_inputs()), network, teacher)[0].backward()
        assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in network.parameters())


def test_an_engine_file_teaches_none_of_the_heads_that_it_lacks():
    network = untrained("transformer")[0]
    loss_of(network(*position_inputs()), network, Teacher(TEACHER))[0].backward()
    assert not network.value_head.conv_seki.weight.grad.any()
    assert network.policy_head.conv2p.weight.grad.flatten(1).any(1).tolist() == [True, False, True, False, True, True]


def test_the_outputs_turn_with_their_rows():
    batch = next(iter(served(path=SAMPLE_FILES[0]).train_dataloader()))
    plain = {name: part for name, part in batch.items() if name != rows.SYMMETRY}
    expected = Teacher(TEACHER).lesson(rows.unpack_inputs(plain))
    torch.testing.assert_close(rows.unpack_lesson(plain), expected, rtol=1e-3, atol=1e-4)  # float16 has 11 bits
    for symmetry in range(rows.SYMMETRIES):
        turned = plain | {rows.SYMMETRY: symmetry}
        lesson, mask = rows.unpack_lesson(turned), rows.unpack_inputs(turned).planes[:, 0]
        assert torch.equal(lesson.maps[:, 0] != 0, mask > 0)
        assert torch.equal(lesson.moves[:, 0, :-1].view_as(mask) > -1000, mask > 0)
        assert symmetry == 0 or not torch.equal(lesson.maps, rows.unpack_lesson(plain).maps)


def test_the_outputs_are_computed_once_for_each_teacher_and_block_of_rows(asked, monkeypatch):
    monkeypatch.setattr(teaching, "BLOCK_ROWS", 256)
    expected = list(served(path=SAMPLE_FILES[0]).train_dataloader())
    count = len(np.load(SAMPLE_FILES[0])[npz.GLOBALS])
    assert sum(asked) == count > 512
    copies = {"teacher": shutil.copy(TEACHER, "net.bin.gz"), "path": shutil.copy(SAMPLE_FILES[0], "rows.npz")}
    asked.clear()
    min(Path("runs/.go-cache").rglob("*.npz")).unlink()  # as after a kill
    torch.testing.assert_close(list(served(**copies).train_dataloader()), expected, rtol=0, atol=0)
    assert len(asked) == 1
    asked.clear()
    list(served(path=SAMPLE_FILES[0], val_path=SAMPLE_FILES[1], val_max_rows=3).val_dataloader())
    assert asked == [256]
    next(iter(served(OTHER, path=SAMPLE_FILES[0]).train_dataloader()))
    assert sum(asked) == 256 + count


def test_own_positions_are_games_whose_outputs_come_with_their_moves(asked):
    settings = {"positions": 600, "pos_len": 5, "batch_size": 600, "shuffle": False, "random_symmetry": False}
    (batch,) = served(**settings).train_dataloader()
    assert sum(asked) == 600
    inputs = rows.unpack_inputs(batch)
    torch.testing.assert_close(rows.unpack_lesson(batch), Teacher(TEACHER).lesson(inputs), rtol=1e-3, atol=1e-4)
    mover, other, last_move = (inputs.planes[:, plane] for plane in (1, 2, 9))
    goes_on = last_move[1:].flatten(1).any(1)
    assert goes_on.sum() > 300 and not (last_move[1:] * (mover + other)[:-1])[goes_on].any()
    assert (mover[1:] <= other[:-1])[goes_on].all() and (other[1:] <= mover[:-1] + last_move[1:])[goes_on].all()
    assert len(inputs.global_inputs[:, 5].unique()) > 10 and len(inputs.global_inputs[:, 6:11].unique(dim=0)) > 2
    torch.testing.assert_close(list(served(**settings, cache_path="other").train_dataloader()), [batch], rtol=0, atol=0)
    (reseeded,) = served(**settings, seed=1).train_dataloader()
    assert not torch.equal(reseeded[npz.PLANES], batch[npz.PLANES])


@pytest.mark.slow
def test_a_student_learns_and_then_needs_no_teacher(command):
    settings = {"model.teacher": shutil.copy(TEACHER, "net.bin.gz"), "model.kind": "b2c16-fson", "data.pos_len": 5}
    settings |= {"data.positions": 100_000, "length": 0.005, "data.batch_size": 32, "data.val_fraction": 0.2}
    run = lt.fit("go-distill.yaml", settings | {"data.samples_per_epoch": 160})
    curve = [line["val/policy_kl"] for line in metric_lines(run.path) if "val/policy_kl" in line]
    assert curve[-1] < curve[0] / 2
    assert "val/value_kl" in lt.validate(run.path)
    Path("net.bin.gz").unlink()
    command("go", "export", run.path, "student.bin.gz")
    on_rows = {"model.targets": "rows", "data.val_path": SAMPLE_FILES[0], "data.pos_len": 9, "data.val_max_rows": 8}
    assert "val/p0loss" in lt.validate(run.path, on_rows)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "data"), [(1, "own"), pytest.param(2, "games", marks=pytest.mark.long)])
def test_a_student_resumes_exactly_without_the_cache_but_not_with_another_teacher(command, ranks, data):
    settings = shortened("go-distill.yaml") | {"model.teacher": shutil.copy(TEACHER, "net.bin.gz")}
    settings |= {"trainer.limit_train_batches": 3, "trainer.max_steps": 5, "trainer.log_every_n_steps": 1}
    if data == "games":
        settings |= {"data.path": write_games(), "data.positions": None}
    fit = ["fit", "--config=go-distill.yaml", *as_options(settings), "--checkpoint.longterm_every_n_steps=2"]
    start_command(*fit, "--name=unbroken", ranks=ranks).finish()
    assert "teacher" not in checkpoint_of("runs/unbroken")["lightning_tasks"]["go"]
    shutil.copytree("runs/unbroken", "runs/resumed")
    shutil.copy("runs/unbroken/checkpoints/longterm-step-000000002.ckpt", "runs/resumed/checkpoints/last.ckpt")
    shutil.rmtree("runs/.go-cache")
    assert "at step 2" in start_command(*fit, "--name=resumed", ranks=ranks).finish()
    assert_same_run("runs/resumed", "runs/unbroken")
    shutil.copy(OTHER, "net.bin.gz")
    error = command(*fit, "--name=resumed", "--trainer.max_steps=6", expect=2).err
    assert "model.teacher: " in error and "is not the network that has taught" in error


def test_a_loader_of_ones_own_needs_no_stored_outputs():
    task, data = lt.GoTask("b1c6nbt", teacher=TEACHER), GoDataModule(val_path=SAMPLE_FILES[0], val_max_rows=8)
    (computed,) = quiet_trainer().validate(task, DataLoader([*data.val_dataloader()], batch_size=None), verbose=False)
    assert computed["val/loss"] > 0 and not Path("runs/.go-cache").exists()
    (stored,) = quiet_trainer().validate(task, data, verbose=False)
    assert stored["val/loss"] == pytest.approx(computed["val/loss"], rel=1e-3)  # they are rounded to float16


def test_an_untrained_network_learns_the_games_moves_with_a_teachers_judgement():
    task = lt.GoTask("b1c6nbt", teacher=TEACHER, distillation_scale=1)
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0, log_every_n_steps=1)
    trainer.fit(task, GoDataModule(write_games(), batch_size=4))
    assert min(trainer.callback_metrics[f"train/{name}"] for name in ("distloss", "p0loss")) > 0.1


def test_what_is_missing_is_named(command):
    fit, taught = ("fit", "--config=go-distill.yaml"), f"--model.teacher={TEACHER}"
    assert "model.teacher: give the network" in command(*fit, expect=2).err
    assert "gone.bin.gz" in command(*fit, "--model.teacher=gone.bin.gz", expect=2).err
    assert "data.path: a teacher's own" in command(*fit, taught, "--model.kind=b2c16-meta", expect=2).err
    assert "model.value_loss_scale: has no effect" in command(*fit, taught, "--model.value_loss_scale=2", expect=2).err
    assert "data.positions: have no" in command("fit", "--config=go.yaml", "--data.positions=999", expect=2).err
    with_metadata = f"--model.teacher={EXPORT / 'metadata/model.ckpt'}"
    assert "lacks metadataInputNC" in command(*fit, with_metadata, f"--data.path={SAMPLE_FILES[0]}", expect=2).err
