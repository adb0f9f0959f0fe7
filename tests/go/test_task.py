import math
import pickle

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from benchmarks.short_runs.inputs import SAMPLE_FILES
from benchmarks.short_runs.results import checkpoint_of, metric_lines, weights_differ
from lightning_tasks import GoTask, InputError, RunFailed
from lightning_tasks.callbacks import Lookahead, StagedLR
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go import rows
from lightning_tasks.datamodules.go.arrays import POLICY_TARGETS
from lightning_tasks.go.recipe import clip_gradients
from tests.processes import start_command
from tests.support import DATA, quick_go, quiet_trainer, sample_rows, save_rows

pytestmark = pytest.mark.slow
EXPORT = DATA / "go/export"


def small_data(**settings):
    return GoDataModule(**{"path": SAMPLE_FILES[0], "batch_size": 8, "val_max_rows": 16} | settings)


def test_a_plain_trainer_and_default_arguments_are_enough():
    task = GoTask()
    before = {name: tensor.clone() for name, tensor in task.state_dict().items()}
    trainer = Trainer(fast_dev_run=True, accelerator="cpu")
    trainer.fit(task, GoDataModule())
    assert weights_differ(before, task.state_dict())
    assert math.isfinite(trainer.callback_metrics["train/loss"]) and math.isfinite(trainer.callback_metrics["val/loss"])


def test_a_short_run_learns(command):
    command(
        "fit",
        "--config",
        "go.yaml",
        "--name=a",
        "--trainer.max_steps=150",
        "--staged_lr.warmup=640",
        "--data.batch_size=32",
    )
    last = metric_lines("runs/a")[-1]
    # A uniform policy scores ln(82) = 4.4 on a 9x9 board, and its top move agrees about once in 50.
    assert last["val_live/p0loss"] < 3.7 and last["val_live/pacc1"] > 0.1


@pytest.mark.parametrize("case", sorted(path.parent.name for path in EXPORT.glob("*/model.ckpt")))
def test_predict_gives_katagos_outputs(command, case):
    options = ["--model.init_from", EXPORT / case / "model.ckpt", "--data.path", EXPORT / "positions.npz"]
    options += ["--weights", "averaged"] if case.endswith("-swa") else []
    command("predict", "--config", "go.yaml", *options, "--data.batch_size=3", "--out", "out.npz")
    actual, expected = np.load("out.npz"), np.load(EXPORT / case / "network.npz")
    assert actual.files == ["policy", "value", "misc", "moremisc", "ownership"]
    for name in expected.files:
        on_board = expected[name] > -1000  # beside -5000, float32 has no digits left for 1e-4
        np.testing.assert_allclose(actual[name][on_board], expected[name][on_board], rtol=0, atol=1e-4, err_msg=name)
        assert (actual[name][~on_board] < -1000).all()


def test_on_board_outputs_do_not_depend_on_the_tensor_size():
    task = GoTask(init_from=EXPORT / "nested-fson-mish-bnh/model.ckpt").eval()
    planes, global_inputs, _ = rows.unpack_inputs(small_data().example_batch(3))
    small, large = task(planes, global_inputs)[0], task(torch.nn.functional.pad(planes, (0, 4, 0, 4)), global_inputs)[0]
    torch.testing.assert_close(large.value, small.value)
    torch.testing.assert_close(large.ownership[..., :9, :9], small.ownership)


def test_a_row_without_visits_gives_a_finite_loss(tmp_path):
    arrays = sample_rows()
    arrays[POLICY_TARGETS][::2] = 0
    trainer = quiet_trainer()
    (scores,) = trainer.validate(GoTask(), small_data(val_path=save_rows(tmp_path / "a.npz", arrays)), verbose=False)
    assert all(map(math.isfinite, scores.values()))


@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_gradient_that_is_not_finite_is_not_applied(bad):
    gradients = [torch.tensor([1.0, bad]), torch.tensor([2.0])]
    assert not clip_gradients(gradients, 10.0).isfinite()
    assert all((gradient == 0).all() for gradient in gradients)


def test_divergence_stops_the_run():
    trainer = quiet_trainer(max_steps=40, callbacks=[StagedLR(scale=1e30)], log_every_n_steps=10)
    with pytest.raises(RunFailed, match="diverged"):
        trainer.fit(GoTask(gnorm_clip_scale=1e20), small_data())


def test_an_epoch_shorter_than_lookaheads_cycle_still_trains():
    task = GoTask()
    before = {name: tensor.clone() for name, tensor in task.state_dict().items()}
    trainer = quiet_trainer(max_epochs=1, limit_train_batches=2, callbacks=[Lookahead(reset_at_epoch_end=True)])
    trainer.fit(task, small_data())
    assert weights_differ(before, task.state_dict())


def test_the_logging_interval_does_not_change_training(command):
    for interval in (1, 5):
        command("fit", *quick_go(f"--name={interval}", f"--trainer.log_every_n_steps={interval}", steps=8))
    assert not weights_differ(checkpoint_of("runs/1")["state_dict"], checkpoint_of("runs/5")["state_dict"])


def test_gradient_statistics_cover_any_network():
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    task = GoTask("b2c16-fson", gradient_stats=True)
    weight = task.network.linear_global.weight.detach().clone()
    trainer.fit(task, small_data())
    scale, gradient, turning = (
        float(trainer.callback_metrics[f"train/linear_global.weight.{name}_batch"])
        for name in ("SCALE", "GRADSC", "OGRADSC")
    )
    assert scale == pytest.approx(float(weight.square().mean().sqrt()) * math.sqrt(19 / 2))
    assert 0 < turning <= gradient
    assert "train/blocks.1.normactconv2.norm.gamma.SCALE_batch" in trainer.callback_metrics


@pytest.mark.parametrize("precision", ["bf16", "fp16", "float64"])
def test_other_precisions_train_like_float32(precision):
    settings = {
        "float32": {},
        "bf16": {"precision": "bf16-mixed"},
        "float64": {"precision": "64-true"},
        # So large that the first steps overflow and are skipped.
        "fp16": {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**12))]},
    }
    losses = []
    for name in ("float32", precision):
        torch.manual_seed(0)
        task, trainer = (
            GoTask("b1c6nbt-fbrng-mish-bnh"),
            quiet_trainer(max_steps=12, limit_val_batches=0, **settings[name]),
        )
        before = task.network.linear_global.weight.detach().clone()
        trainer.fit(task, small_data())
        assert not torch.equal(before, task.network.linear_global.weight.float())
        losses.append(float(trainer.callback_metrics["train/loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=0.02)  # bf16 has 8 bits, and fp16 skips some steps


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_on_cuda(command, precision):
    command(
        "fit",
        *quick_go(
            "--name=a",
            "--trainer.accelerator=cuda",
            "--trainer.devices=1",
            f"--trainer.precision={precision}",
            steps=40,
        ),
    )
    assert math.isfinite(metric_lines("runs/a")[-1]["val/loss"])


WITHOUT_RANK_DIFFERENCES = [
    "--model.kind=b2c16-fs-mish",
    "--model.seki_loss_scale=0",
    "--data.random_symmetry=false",
    "--data.history_masking=false",
    "--brenorm=null",
]


def test_two_ranks_and_accumulation_equal_the_doubled_batch(command):
    options = quick_go(*WITHOUT_RANK_DIFFERENCES, steps=12, preset="go-sgd.yaml")
    job = start_command("fit", *options, "--name=ranks", ranks=2)
    command("fit", *options, "--name=doubled", "--data.batch_size=16")
    cadence = ["--adaptive_weight_decay.refresh_every_n_batches=4", "--adaptive_weight_decay.average_over_batches=6"]
    command("fit", *options, "--name=accumulated", "--trainer.accumulate_grad_batches=2", *cadence)
    command("fit", *options, "--name=single")
    job.finish()
    expected = checkpoint_of("runs/doubled")["state_dict"]
    for name in ("ranks", "accumulated"):
        torch.testing.assert_close(checkpoint_of(f"runs/{name}")["state_dict"], expected, rtol=0, atol=1e-5)
    assert max((checkpoint_of("runs/single")["state_dict"][key] - expected[key]).abs().max() for key in expected) > 1e-3
    for key in ("train/p0loss", "train/nsamp", "val/p0loss", "val/nsamp"):
        two, one = (
            [line[key] for line in metric_lines(f"runs/{name}") if key in line] for name in ("ranks", "doubled")
        )
        assert two == pytest.approx(one, rel=1e-5)


def test_trainer_level_clipping_is_refused():
    with pytest.raises(InputError, match="gnorm_clip_scale"):
        quiet_trainer(max_steps=1, gradient_clip_val=1.0).fit(GoTask(), small_data())


@pytest.mark.parametrize("settings", [{"kind": "b1c6nbt-meta"}, {"meta_kata_only_soft_policy": True}])
def test_rows_without_metadata_are_refused_before_training(settings):
    with pytest.raises(InputError, match=f"{SAMPLE_FILES[0].name}: lacks metadataInputNC"):
        quiet_trainer(max_steps=1).fit(GoTask(**settings), small_data())


def test_a_plain_trainers_checkpoint_outlives_the_file_it_began_from(tmp_path):
    source = tmp_path / "source.ckpt"
    source.write_bytes((EXPORT / "fixbrenorm/model.ckpt").read_bytes())
    task, trainer = GoTask(init_from=source), quiet_trainer(max_steps=2)
    trainer.fit(task, small_data())
    trainer.save_checkpoint("ours.ckpt")
    source.unlink()
    for again in (GoTask.load_from_checkpoint("ours.ckpt", weights_only=True), GoTask(init_from="ours.ckpt")):
        assert not weights_differ(task.state_dict(), again.state_dict())
        assert again.weight_norm_baselines == task.weight_norm_baselines


def test_a_task_can_be_sent_to_a_spawned_process():
    task = GoTask()
    assert not weights_differ(task.state_dict(), pickle.loads(pickle.dumps(task)).state_dict())
