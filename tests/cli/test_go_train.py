"""``go train`` and ``go convert``: KataGo's flags, and the files that its scripts read."""

import collections
import json
import random
import shutil
import time
from pathlib import Path

import pytest
import torch
import yaml

import lightning_tasks as lt
from benchmarks.short_runs.inputs import TINY_TRANSFORMER
from benchmarks.short_runs.results import assert_identical, checkpoint_of, weights_differ
from lightning_tasks.cli.main import main
from lightning_tasks.datamodules import GoDataModule
from lightning_tasks.datamodules.go import rows
from lightning_tasks.go.commands.train import FLAGS
from lightning_tasks.go.original import read_go_checkpoint
from tests.processes import Job
from tests.support import DATA

pytestmark = pytest.mark.slow
SHUFFLE = DATA / "go/shuffled-2024"
KATAGOS = DATA / "go/export/trained-b2c16-swa/model.ckpt"
FLAGS_OF_2024 = """traindir datadir exportdir exportprefix initial-checkpoint pos-len batch-size samples-per-epoch
model-kind lr-scale lr-scale-auto gnorm-clip-scale sub-epochs swa-period-samples swa-scale lookahead-k lookahead-alpha
lookahead-print multi-gpus use-fp16 epochs-per-export export-prob max-epochs-this-instance max-training-samples
sleep-seconds-per-epoch max-train-bucket-per-new-data max-train-bucket-size max-train-steps-since-last-reload
stop-when-train-bucket-limited max-val-samples randomize-val no-export no-repeat-files quit-if-no-data gnorm-stats-debug
brenorm-avg-momentum brenorm-target-rmax brenorm-target-dmax brenorm-adjustment-scale soft-policy-weight-scale
disable-optimistic-policy meta-kata-only-soft-policy value-loss-scale td-value-loss-scales seki-loss-scale
variance-time-loss-scale main-loss-scale intermediate-loss-scale"""


def train(more="", folder="train/net", epochs=1, kind="b2c16"):
    """Epochs of six steps of eight rows."""
    line = f"go train -traindir {folder} -pos-len 9 -batch-size 8 -model-kind {kind} -samples-per-epoch 48"
    line += f" -max-val-samples 10 -sleep-seconds-per-epoch 0 -max-epochs-this-instance {epochs} {more}"
    return [*line.split(), *([] if "datadir" in more else ["-datadir", str(SHUFFLE)])]


def load(path):
    return torch.load(path, weights_only=True)


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_every_flag_of_december_2024_is_there():
    assert set(FLAGS_OF_2024.split()) <= FLAGS.keys()


def test_the_folder_has_katagos_files_in_its_formats(command):
    command(*train("-exportdir torchmodels_toexport -exportprefix run", epochs=6))
    ours, katagos = load("train/net/checkpoint.ckpt"), load(KATAGOS)
    assert ours.keys() - {"written_by"} == katagos.keys() and ours["config"] == katagos["config"]
    for key in ("model", "swa_model", "metrics", "train_state"):
        assert {k: type(v) for k, v in ours[key].items()} == {k: type(v) for k, v in katagos[key].items()}, key
    for key in ("running_metrics", "last_val_metrics"):
        assert ours[key].keys() == {"sums", "weights"}
        assert {name for name in katagos[key]["sums"] if not name.startswith(("window", "exgnorm"))} == ours[key][
            "sums"
        ].keys()
    groups = [[(g["group_name"], g["params"]) for g in c["optimizer"]["param_groups"]] for c in (ours, katagos)]
    assert groups[0] == groups[1] and ours["optimizer"]["state"].keys() == katagos["optimizer"]["state"].keys()

    samples = [
        load(f"train/net/checkpoint{name}.ckpt")["train_state"]["global_step_samples"]
        for name in ("", "_prev0", "_prev3")
    ]
    assert samples == [288, 240, 96] and not Path("train/net/checkpoint_prev4.ckpt").exists()
    assert {path.parent.name for path in Path("torchmodels_toexport").glob("*/*")} == {
        f"run-s{48 * n}-d4344" for n in range(1, 7)
    }
    for name in ("metrics_train.json", "metrics_val.json"):
        lines = lines_of(f"train/net/{name}")
        assert len(lines) == 6 and lines[0].keys() == lines_of(DATA / "go/trainer-output" / name)[0].keys()
    assert lines[-1]["nsamp"] == 10 and lines[-1]["nsamp_train"] == 288
    assert "Exported" in Path("train/net/train0.log").read_text()


def test_the_printed_config_gives_the_same_run(command):
    options = "-lr-scale-auto -lookahead-k 2 -td-value-loss-scales 0.1,0.2,0.3 -brenorm-target-rmax 2 -sub-epochs 2"
    command(*train(options, kind="b1c6nbt-brn"))
    printed = command(*train(f"{options} -print-config", "other", kind="b1c6nbt-brn")).out
    config = yaml.safe_load(printed)
    assert config["model"]["init_args"]["td_value_loss_scales"] == [0.1, 0.2, 0.3]
    assert (config["swa"]["period_samples"], config["brenorm"]["target_rmax"]) == (24, 2)
    assert config["staged_lr"]["scale"][0]["factor"] == 8 and config["staged_lr"]["warmup"][0]["factor"] == 1 / 20
    Path("same.yaml").write_text(printed)
    command("fit", "--config=same.yaml")
    assert_identical(load("runs/same/checkpoint.ckpt"), load("train/net/checkpoint.ckpt"))


def test_one_epoch_per_process_equals_one_process_and_exports_on_schedule(command):
    command(*train("-exportdir all -epochs-per-export 2", "together", epochs=4))
    for _ in range(4):
        command(*train("-exportdir each -epochs-per-export 2", "apart"))
    assert_identical(load("apart/checkpoint.ckpt"), load("together/checkpoint.ckpt"))
    assert sorted(path.name for path in Path("each").iterdir()) == ["apart-s192-d4344", "apart-s96-d4344"]


@pytest.mark.parametrize("flag", ["-no-export", "-export-prob 0", "-gnorm-stats-debug"])
def test_no_exports(command, flag):
    command(*train(f"-exportdir exports {flag}"))
    assert not Path("exports").exists()
    assert bool(list(Path("train").rglob("*.ckpt"))) == ("debug" not in flag)


def test_long_term_checkpoints(command):
    command(*train("--trainer.callbacks.longterm_every_hours=1e-9"))
    (path,) = Path("train/net/longterm_checkpoints").iterdir()
    assert time.strptime(path.name, "%Y%m%d-%H%M%S.ckpt")
    assert_identical(load(path), load("train/net/checkpoint.ckpt"))


def hand_to_katago(source, folder, **train_state):
    """The checkpoint as train.py saves it: without our mark, and with the defaultdicts that torch refuses."""
    saved = {key: value for key, value in load(source).items() if key != "written_by"}
    saved["running_metrics"] = {k: collections.defaultdict(float, v) for k, v in saved["running_metrics"].items()}
    saved["train_state"] |= train_state
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.save(saved, Path(folder, "checkpoint.ckpt"))


@pytest.mark.parametrize("flags", ["", "-use-normuon -attn-logit-penalty-cap 0.1", "-use-adamw"])
def test_all_of_the_state_survives_the_way_through_katagos_format(command, flags):
    """With one file for each epoch and no augmentation, taking over is as good as never having stopped."""
    Path("data/train").mkdir(parents=True)
    shutil.copy(SHUFFLE / "train.json", "data")
    shutil.copy(SHUFFLE / "val/data0.npz", "data/train")
    size = len(GoDataModule("data", val_fraction=0, batch_size=1).train_dataloader())
    options = f"-datadir data -samples-per-epoch {size} -batch-size {size // 4} -swa-period-samples {size * 0.7}"
    options += " -lookahead-k 2 -lr-scale 20 --data.shuffle=false --data.random_symmetry=false"
    options += " --data.history_masking=false"
    kind = "b1c6nbt-fson-rvgl-bnh"
    if flags:
        network = lt.GoTask("b4c256h4nbttflrs-fson-rsnh", TINY_TRANSFORMER).network
        torch.save({"config": network.config, "model": network.state_dict()}, "start.ckpt")
        options += f" {flags} -initial-checkpoint start.ckpt"
    command(*train(options, "ours", epochs=2, kind=kind))
    hand_to_katago("ours/checkpoint_prev0.ckpt", "theirs")
    assert (
        "with its weights, counters, optimiser, averaged weights" in command(*train(options, "theirs", kind=kind)).out
    )
    taken_over, unbroken = (load(f"{folder}/checkpoint.ckpt") for folder in ("theirs", "ours"))
    for key in ("model", "swa_model", "metrics", "running_metrics"):
        torch.testing.assert_close(taken_over[key], unbroken[key], rtol=1e-5, atol=1e-7)
    assert weights_differ(unbroken["model"], load("ours/checkpoint_prev0.ckpt")["model"])
    assert taken_over["train_state"]["global_step_samples"] == 2 * size


def test_a_folder_of_katagos_is_continued_and_can_go_back_and_forth(command):
    used = {str(path) for path in sorted((SHUFFLE / "train").glob("*.npz"))[1:]}
    hand_to_katago(KATAGOS, "train/net", data_files_used=used, train_bucket_level=100, train_bucket_level_at_row=4344)
    flags = "-max-train-bucket-per-new-data 1 -stop-when-train-bucket-limited"
    outcome = command(*train(flags, epochs=-1, kind="b6c96"))
    assert "-model-kind b6c96 is not used" in outcome.err and "train bucket holds 4 rows" in outcome.out
    ours = load("train/net/checkpoint.ckpt")
    assert ours["train_state"]["global_step_samples"] == 6208 + 96
    assert ours["train_state"]["data_files_used"] == {str(path) for path in (SHUFFLE / "train").glob("*.npz")}
    assert ours["swa_model"]["n_averaged"] > load(KATAGOS)["swa_model"]["n_averaged"]

    hand_to_katago("train/net/checkpoint.ckpt", "train/net", global_step_samples=9000)
    assert "Moved the old run" in command(*train()).out
    assert load("train/net/checkpoint.ckpt")["train_state"]["global_step_samples"] == 9048
    command(*train())
    shutil.copy("train/net/checkpoint_prev0.ckpt", "train/net/checkpoint.ckpt")  # the way to undo an epoch
    assert "at 9,048 samples" in command(*train()).out


def test_an_initial_checkpoint_counts_only_for_an_empty_folder(command):
    assert "Resuming from" in command(*train(f"-initial-checkpoint {KATAGOS}")).out
    other = DATA / "go/export/fixbrenorm/model.ckpt"
    assert "-initial-checkpoint is not used" in command(*train(f"-initial-checkpoint {other}")).err
    assert load("train/net/checkpoint.ckpt")["train_state"]["global_step_samples"] == 6208 + 96


def test_an_average_that_was_never_updated_is_not_the_initial_weights(command):
    command(*train("-swa-period-samples 1e9"))
    saved = load("train/net/checkpoint.ckpt")
    assert saved["swa_model"].pop("n_averaged") == 0
    assert_identical({key.removeprefix("module."): value for key, value in saved["swa_model"].items()}, saved["model"])


def without_times(path):
    return [{key: value for key, value in line.items() if not key.startswith("time")} for line in lines_of(path)]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_killed_at_random_it_ends_with_the_same_files(ranks):
    def start(folder):
        flags = f"-exportdir {folder}-exports -exportprefix a -max-training-samples 480"
        flags += " --checkpoint.every_n_steps=2" if folder == "killed" else ""
        flags += " -multi-gpus 0,1 --trainer.accelerator=cpu --trainer.devices=2" if ranks > 1 else ""
        return Job(main, train(flags, folder, epochs=-1, kind="b1c6nbt"), ranks=ranks)

    start("unbroken").finish()
    moments = random.Random(0)
    for _ in range(3):
        job = start("killed")
        job.wait_until(lambda job=job: "Exported" in job.output)
        time.sleep(moments.uniform(0, 0.1))
        job.kill()
    assert "Resuming" in start("killed").finish()
    assert_identical(load("killed/checkpoint.ckpt"), load("unbroken/checkpoint.ckpt"))
    for name in ("metrics_train.json", "metrics_val.json"):
        assert without_times(f"killed/{name}") == without_times(f"unbroken/{name}")
    assert {path.name for path in Path("killed-exports").iterdir()} == {
        p.name for p in Path("unbroken-exports").iterdir()
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-use-aurora", "-use-aurora: this flag of KataGo v1.17 is not implemented"),
        ("-use-adamw -use-muon", "-use-adamw and -use-muon exclude each other"),
        ("-lr-scale 2 -lr-scale-auto", "-lr-scale and -lr-scale-auto exclude each other"),
        ("-pos-len 19", "-pos-len (data.pos_len): is 19, but"),
        ("-datadir nowhere -quit-if-no-data", "-datadir (data.path): "),
        ("-lookahead-alpha 2", "-lookahead-alpha (lookahead.alpha): got 2"),
        ("-model-kind b6c69", "-model-kind: unknown model kind"),
        ("-batchsize 8", "Did you mean --batch-size"),
        ("-initial-checkpoint model.bin.gz", "model.bin.gz: cannot be read"),
        ("-always-initial-checkpoint", "Give -initial-checkpoint too"),
        ("-lr-schedule (0,2) -lr-scale-auto2 1", "-lr-scale-auto2 and -lr-schedule exclude each other"),
        ("-lr-schedule (5,2)", "start at 0 and rise"),
        ("-lr-schedule (0,2),(1M,3),(1000k,1)", "start at 0 and rise"),
        ("-lr-schedule 0:2", "give points such as"),
        ("-lr-schedule (0,nan)", "factors above 0"),
        ("-recipe v1.16", "-recipe (model.recipe): got 'v1.16'"),
        ("-recipe dec2024 -model-kind b2c16-rnh", "knows no transformers or RMS norms"),
        ("-input-wd-factor 2", "-input-wd-factor (model.input_wd_factor): the SGD of December 2024 has no such group"),
        ("-attn-logit-penalty-cap 9", "this network has no attention layers"),
    ],
)
def test_bad_flags(command, flags, message):
    assert message in command(*train(flags), expect=2).err
    assert not Path("train").exists()


def test_a_folder_that_has_lost_its_checkpoint_is_not_started_afresh(command):
    Path("train/net").mkdir(parents=True)
    shutil.copy(KATAGOS, "train/net/checkpoint_prev0.ckpt")
    assert "checkpoint_prev0.ckpt is there" in command(*train(), expect=2).err


def test_convert_keeps_the_weights_the_average_and_the_optimiser(command):
    command("go", "convert", DATA / "format-1", "out.ckpt")
    converted, ours = load("out.ckpt"), checkpoint_of(DATA / "format-1", "best")
    for weights in ("live", "averaged"):
        again = lt.GoTask(init_from="out.ckpt", init_weights=weights)
        assert not weights_differ(again.state_dict(), lt.load(DATA / "format-1", weights).state_dict())
    assert_identical(converted["optimizer"]["state"], ours["optimizer_states"][0]["state"])
    assert converted["train_state"]["global_step_samples"] == 56 and converted["train_state"]["brenorm_rmax"] > 1


def test_convert_undoes_centred_gammas_which_the_earlier_scripts_would_misread(command):
    saved = load(DATA / "go/export/nested-fson-mish-bnh/model.ckpt")
    saved["config"]["gamma_weight_decay_center_1"] = True
    torch.save(saved, "centred.ckpt")
    assert "December 2024 and of v1.17" in command("go", "convert", "centred.ckpt", "plain.ckpt").out
    assert "gamma_weight_decay_center_1" not in read_go_checkpoint(Path("plain.ckpt"))["config"]
    inputs = rows.unpack_inputs(GoDataModule(SHUFFLE).example_batch(2))
    assert_identical(*(tuple(lt.GoTask(init_from=name).eval()(*inputs)[0]) for name in ("plain.ckpt", "centred.ckpt")))
    assert "the checkpoint itself" in command("go", "convert", "plain.ckpt", "plain.ckpt", expect=2).err


def test_a_checkpoint_trained_further_elsewhere_is_gone_on_from(command):
    command(*train(folder="here"))
    shutil.copytree("here", "elsewhere")
    command(*train(folder="elsewhere", epochs=2))
    shutil.copy("elsewhere/checkpoint.ckpt", "here")
    assert "at 144 samples" in command(*train(folder="here")).out


def test_a_kill_between_katagos_checkpoint_and_ours_still_resumes_exactly(command):
    command(*train(folder="unbroken", epochs=2))
    shutil.copytree("unbroken", "killed")
    shutil.copy("killed/checkpoints/earlier-step-000000006.ckpt", "killed/checkpoints/last.ckpt")
    assert "last.ckpt at step 6" in command(*train(folder="killed")).out
    assert_identical(load("killed/checkpoint.ckpt"), load("unbroken/checkpoint.ckpt"))


def test_an_epoch_that_has_become_shorter_than_its_trained_part_is_closed(command):
    command(*train("--trainer.max_steps=4"))
    command(*train("-samples-per-epoch 16"))
    assert load("train/net/checkpoint.ckpt")["train_state"]["global_step_samples"] == 5 * 8
    command(*train("-samples-per-epoch 16"))
    assert load("train/net/checkpoint.ckpt")["train_state"]["global_step_samples"] == 7 * 8


def test_a_folder_goes_on_with_another_optimiser(command):
    for count, (flag, name) in enumerate(
        [("", "sgd"), ("-use-muon", "muon"), ("-use-muon", "muon"), ("-use-adamw", "adamw")], 1
    ):
        command(*train(flag))
        assert checkpoint_of("train/net")["hyper_parameters"]["optimizer"] == name
        assert load("train/net/checkpoint.ckpt")["train_state"]["global_step_samples"] == 48 * count
    assert len(list(Path("train").iterdir())) == 3  # each change has put the run before it aside


def test_the_recipe_chooses_the_tables(command):
    def config(flags, **more):
        return yaml.safe_load(command(*train(f"{flags} -print-config", **more)).out)

    for flags, kind, warmup, end in [
        ("", "b2c16", 5, 200),
        ("-recipe v1.17", "b2c16", 20, 550),
        ("", "b2c16-rnh", 20, 550),
    ]:
        own = config(f"{flags} -lr-scale-auto", kind=kind)
        assert (
            own["staged_lr"]["warmup"][0]["factor"] == 1 / warmup and own["staged_lr"]["scale"][0]["end"] == end * 1e6
        )
        assert own["model"]["init_args"]["scoring_loss_scale"] == (0.5 if end == 200 else 0.25)
    assert config("-lr-scale-auto2 0.5")["staged_lr"]["scale"][0] == {"end": 20_000_000, "factor": 6}
    assert [phase["end"] for phase in config("-lr-schedule (0,3);(1.5g,2)")["staged_lr"]["scale"]] == [1.5e9, None]


def test_an_initial_checkpoint_can_be_made_to_win(command):
    assert "-data-prefetch-depth changes nothing" in command(*train("-data-prefetch-depth 2 -use-tf32-matmul")).err
    assert torch.get_float32_matmul_precision() == "highest"
    command(*train(f"-initial-checkpoint {KATAGOS} -always-initial-checkpoint"))
    assert load("train/net/checkpoint.ckpt")["train_state"]["global_step_samples"] == 6208 + 48
