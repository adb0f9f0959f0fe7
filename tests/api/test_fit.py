"""The run folder: which one a command uses, what it holds, and what running again does to it."""

import json
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback

import lightning_tasks as lt
from benchmarks.short_runs.inputs import QUICK_GO
from benchmarks.short_runs.results import assert_same_run, checkpoint_of, metric_lines, weights_differ
from lightning_tasks.api import trainers
from lightning_tasks.api.identity import folder_for
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.settings.presets import presets
from lightning_tasks.settings.settings import Settings
from tests.callbacks import user_module
from tests.support import DATA, quick_go

pytestmark = pytest.mark.slow
TRAINED = DATA / "go/export/trained-b2c16-swa/model.ckpt"


def folder(overrides):
    sources = ConfigSources.of(["go.yaml"], list(overrides.items()))
    return folder_for(sources, Settings(sources.options)).relative_to(Path.cwd())


def files_in(path):
    return {file.relative_to(path): file.read_bytes() for file in Path(path).rglob("[!.]*") if file.is_file()}


def test_each_experiment_has_its_own_folder():
    experiments = [{}, {"data.path": "a/rows"}, {"data.path": "b/rows"}, {"seed_everything": 1}, {"swa": None}]
    experiments += [{"staged_lr.scale": scale} for scale in (8, 16, 48)]
    folders = [folder(overrides) for overrides in experiments]
    assert folders[0] == Path("runs/go") and len(set(folders)) == len(experiments)
    assert folders[-1].name.startswith("go-scale-48-")


def test_the_same_experiment_finds_its_folder_however_it_is_spelt():
    expected = folder({"staged_lr.scale": "8", "data.path": "rows"})
    neutral = {"trainer.max_steps": 9, "trainer.devices": 2, "trainer.log_every_n_steps": 1, "time_limit": "1h"}
    neutral |= {"checkpoint.every_n_steps": 5, "data.num_workers": 2}
    assert folder({"data.init_args.path": Path("rows").absolute(), "staged_lr.scale": "8.0"} | neutral) == expected


def test_a_chosen_folder_has_no_suffix():
    assert folder({"name": "mine", "staged_lr.scale": 8}) == Path("runs/mine")
    assert folder({"trainer.default_root_dir": "a b/ü", "staged_lr.scale": 8}) == Path("a b/ü")


@pytest.mark.figures
def test_what_a_run_leaves(command):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    Path("notes.txt").write_text("before\n")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    Path("notes.txt").write_text("after\n")

    outcome = command("fit", *quick_go("--name=a", "--trainer.log_every_n_steps=2", steps=7))
    run = Path("runs/a")
    assert outcome.err == "" and (run / "log.txt").read_text() == outcome.out
    assert (run / "figures/positions.png").read_bytes().startswith(b"\x89PNG") and list(run.glob("tensorboard/events*"))
    provenance = json.loads((run / "provenance.json").read_text())
    assert provenance["command"][:2] == ["lightning-tasks", "fit"] and provenance["git"]["dirty"]
    assert provenance["git"]["changed_files"] == ["notes.txt"]
    assert not [
        path for path in run.glob("provenance*") if b"after" in path.read_bytes().replace(bytes(Path.cwd()), b"")
    ]
    lines = metric_lines(run)
    assert [(line["step"], line["samples"]) for line in lines if "train/loss" in line] == [
        (2, 16),
        (4, 32),
        (6, 48),
        (7, 56),
    ]
    assert {"val/loss", "val/p0loss", "val/vloss", "val/pacc1", "val_live/loss"} <= lines[-1].keys()
    assert checkpoint_of(run)["lightning_tasks"]["format_version"] == 3

    command("fit", "--config", run / "config.yaml", "--name=again")
    assert_same_run("runs/again", run)


def test_a_finished_run_says_so_and_is_left_alone(command):
    command("fit", *quick_go("--name=a"))
    before = files_in("runs/a")
    assert "is finished, at step 4" in command("fit", *quick_go("--name=a")).out
    assert files_in("runs/a") == before


def test_fresh_moves_the_old_run_aside_and_deletes_nothing(command):
    command("fit", *quick_go("--name=a"))
    before = files_in("runs/a")
    command("fit", *quick_go("--name=a", "--fresh", "--data.path=missing"), expect=2)
    assert files_in("runs/a") == before
    command("fit", *quick_go("--name=a", "--fresh", steps=2))
    assert files_in("runs/a.old-1") == before and checkpoint_of("runs/a")["global_step"] == 2


def test_a_users_own_config_is_never_overwritten(command):
    shutil.copy(presets()["go.yaml"], "config.yaml")
    assert "would overwrite it" in command("fit", "--config=config.yaml", "--trainer.default_root_dir=.", expect=2).err


def test_an_edited_config_is_refused_in_its_default_folder(command):
    def write(scale):
        Path("mine.yaml").write_text(presets()["go-sgd.yaml"].read_text().replace("scale: 48", f"scale: {scale}"))
        return ["fit", "--config=mine.yaml", "--trainer.limit_val_batches=1"]

    command(*write(8), "--trainer.max_steps=1")
    (run,) = Path("runs").iterdir()
    error = command(*write(4), "--trainer.max_steps=2", expect=2).err
    assert all(part in error for part in ("staged_lr.scale", "--fresh", "--name", f"--trainer.default_root_dir {run}"))
    assert (
        "Changed: staged_lr.scale"
        in command(*write(4), "--trainer.max_steps=2", f"--trainer.default_root_dir={run}").out
    )
    assert "scale: 8.0" in (run / "config-1.yaml").read_text()


def test_what_makes_the_saved_state_meaningless_is_refused_in_a_chosen_folder(command):
    command("fit", *quick_go("--name=a"))
    before = files_in("runs/a")
    for key, value in {"model.kind": "b2c16", "seed_everything": 1, "model.init_from": TRAINED}.items():
        error = command("fit", *quick_go("--name=a", f"--{key}={value}", steps=8), expect=2).err
        assert key in error and "--fresh" in error
    assert files_in("runs/a") == before


@pytest.mark.filterwarnings("ignore:.*stands aside")
def test_a_run_never_needs_the_file_it_began_from_again(command):
    shutil.copy(TRAINED, "start.ckpt")
    options = quick_go("--model.kind=null", "--model.init_from=start.ckpt", steps=6)
    command("fit", *options, "--name=unbroken")
    command("fit", *options, "--name=a", "--time_limit=0.001")
    Path("start.ckpt").unlink()
    command("fit", *options, "--name=a")
    assert_same_run("runs/a", "runs/unbroken")
    command("validate", "--from=runs/a")
    assert lt.load("runs/a").network.config == torch.load(TRAINED, weights_only=True)["config"]


def test_ckpt_path_branches_a_run_and_the_same_command_resumes_the_branch(command):
    command("fit", *quick_go("--name=a"))
    branch = ["--name=b", "--ckpt_path=runs/a/checkpoints/last.ckpt", "--staged_lr.scale=1"]
    assert "Changed: staged_lr.scale" in command("fit", *quick_go(*branch, steps=6)).out
    assert "runs/b/checkpoints/last.ckpt at step 6" in command("fit", *quick_go(*branch, steps=8)).out
    assert checkpoint_of("runs/a")["global_step"] == 4
    assert (
        "did not start from"
        in command("fit", *quick_go("--name=a", "--ckpt_path=runs/b/checkpoints/last.ckpt"), expect=2).err
    )
    assert "holds no checkpoint" in command("fit", *quick_go("--name=c", "--ckpt_path=last"), expect=2).err


def test_a_trial_writes_nothing(command):
    outcome = command("fit", "--config=go.yaml", "--trainer.fast_dev_run=true")
    assert "val/loss" in outcome.out and outcome.err == "" and not list(Path().iterdir())


def test_stock_callbacks_work_beside_ours(command):
    stock = [
        {"class_path": "EarlyStopping", "init_args": {"monitor": "val/p0loss", "min_delta": 9, "patience": 2}},
        {"class_path": "ModelCheckpoint", "init_args": {"monitor": "val/pacc1", "mode": "max", "dirpath": "stock"}},
    ]
    options = quick_go(
        "--name=a", "--trainer.limit_train_batches=2", f"--trainer.callbacks={json.dumps(stock)}", steps=50
    )
    assert "Finished at step 6" in command("fit", *options).out
    assert "is finished" in command("fit", *options).out
    (best,) = Path("stock").iterdir()
    command("validate", "--from", best, "--name=a")
    *trained, scored = (line["val/pacc1"] for line in metric_lines("runs/a") if "val/pacc1" in line)
    assert scored == max(trained)


def test_stock_early_stopping_can_watch_a_training_figure():
    stop = EarlyStopping("train/loss", min_delta=1000, patience=1)
    settings = {"trainer.limit_train_batches": 2, "trainer.log_every_n_steps": 1}
    assert lt.fit("go.yaml", QUICK_GO | settings, callbacks=[stop]).latest["step"] == 4


def test_fit_and_load_in_python(command):
    run = lt.fit("go.yaml", QUICK_GO | {"trainer.max_steps": 7})
    command("fit", *quick_go("--name=a", steps=7))
    assert_same_run(run.path, "runs/a")
    assert run.metrics[-1]["step"] == 7 and run.latest["val/loss"] > 0
    assert [axes.get_title() for axes in run.plot().axes] == ["loss", "p0loss", "vloss", "pacc1"]
    assert len(run.plot("val/loss", x="samples").axes[0].lines) == 1

    task, saved = lt.load(run.path), checkpoint_of(run.path, "best")
    assert isinstance(task, lt.GoTask) and not task.training
    assert not weights_differ(task.state_dict(), saved["callbacks"]["SWASnapshots"]["weights"])
    assert not weights_differ(lt.load(run.path, "live").state_dict(), saved["state_dict"])
    assert weights_differ(task.state_dict(), saved["state_dict"])


def test_an_interrupt_in_python_saves_and_is_raised():
    class Interrupts(Callback):
        def on_before_backward(self, trainer, module, loss):
            signal.raise_signal(signal.SIGINT)

    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        lt.fit("go.yaml", QUICK_GO, name="a", callbacks=[Interrupts()])
    assert checkpoint_of("runs/a")["global_step"] == 1
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    assert lt.fit("go.yaml", QUICK_GO | {"trainer.max_steps": 3}, name="a").latest["step"] == 3


@pytest.mark.parametrize(
    ("has_gpu", "settings", "is_repeatable"),
    [
        (True, {}, True),
        (True, {"deterministic": False}, False),
        (True, {"benchmark": True}, False),
        (False, {"deterministic": True}, True),
    ],
)
def test_a_gpu_takes_repeatable_kernels_unless_told_otherwise(monkeypatch, has_gpu, settings, is_repeatable):
    seen = []
    monkeypatch.setattr(trainers, "torch", SimpleNamespace(cuda=SimpleNamespace(is_available=lambda: has_gpu)))
    watch = LambdaCallback(
        on_train_start=lambda *_: seen.extend(
            [torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark]
        )
    )
    overrides = {f"trainer.{key}": value for key, value in (settings | {"fast_dev_run": True}).items()}
    lt.fit("go.yaml", QUICK_GO | overrides, callbacks=[watch])
    assert seen == [is_repeatable, not is_repeatable] and not torch.are_deterministic_algorithms_enabled()


def test_a_module_of_the_users_own(command):
    Path("mine.yaml").write_text(
        "model: tests.api.test_fit.WithOwnLoaders\nema: {decay: 0.9}\ntrainer: {max_epochs: 2}"
    )
    command("fit", "--config=mine.yaml")
    assert checkpoint_of("runs/mine")["global_step"] == 20
    assert "not trusted to import code" in command("validate", "--from=runs/mine", expect=2).err
    command("validate", "--config=mine.yaml")
    *trained, scored = metric_lines("runs/mine")
    assert scored["val/loss"] == min(line["val/loss"] for line in trained)


class WithOwnLoaders(user_module.UserModule):
    def train_dataloader(self):
        return user_module.loader()

    def val_dataloader(self):
        return user_module.val_loader()


def test_going_back_to_an_earlier_checkpoint_keeps_the_run_as_it_was(command):
    options = ["--name=a", "--checkpoint.every_n_steps=2"]
    command("fit", *quick_go(*options, steps=8))
    command("fit", *quick_go(*options, "--ckpt_path=runs/a/checkpoints/earlier-step-000000002.ckpt", steps=3))
    assert [checkpoint_of(f"runs/{run}", "best")["global_step"] for run in ("a", "a.old-1")] == [3, 8]
    assert [metric_lines(f"runs/{run}")[-1]["step"] for run in ("a", "a.old-1")] == [3, 8]
    assert not Path("runs/a/checkpoints/earlier-step-000000006.ckpt").exists()


def test_a_stopped_fresh_run_says_how_to_go_on(command):
    assert "again, without --fresh, to resume" in command("fit", *quick_go("--fresh", "--time_limit=0.001")).out


def test_a_figure_that_is_logged_now_and_then_can_be_watched_over_a_resume(command):
    watch = "--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: train/loss, patience: 9}}]"
    options = [watch, "--name=a", "--trainer.log_every_n_steps=3", "--trainer.val_check_interval=5"]
    options.append("--checkpoint.monitor=val_live/loss")
    command("fit", *quick_go(*options, steps=4))
    assert "Finished at step 6" in command("fit", *quick_go(*options, steps=6)).out


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--trainer.precision=bf16-true", "Use bf16-mixed"),
        ("--trainer.accumulate_grad_batches=0", "1 or more"),
        ("--trainer.callbacks=[{class_path: EarlyStopping, init_args: {monitor: val_loss}}]", "Did you mean val/loss"),
    ],
)
def test_a_trainer_setting_that_cannot_work(command, option, message):
    assert message in command("fit", *quick_go(option, "--trainer.limit_train_batches=2"), expect=2).err


@pytest.mark.parametrize(("kind", "threads"), [("b2c16", 1), ("b4c32", 2)])
def test_a_tiny_network_trains_on_one_thread(monkeypatch, kind, threads):
    class Counts(Callback):
        def on_train_start(self, trainer, module):
            self.threads = torch.get_num_threads()

    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(2)
    try:
        lt.fit("go.yaml", QUICK_GO | {"model.kind": kind, "trainer.fast_dev_run": True}, callbacks=[counts := Counts()])
        assert (counts.threads, torch.get_num_threads()) == (threads, 2)
    finally:
        torch.set_num_threads(1)
