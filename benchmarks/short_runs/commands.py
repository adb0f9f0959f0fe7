"""Every preset and every command, cut down to a moment. What they read is written into the working folder."""

import shutil
from pathlib import Path

from benchmarks.short_runs.inputs import (
    QUICK_DISTILL,
    QUICK_GO,
    QUICK_HANDWRITING,
    QUICK_LORENZ,
    QUICK_MEMORY,
    QUICK_VISION,
    SAMPLE_FILES,
    WORKLOADS,
    own_tasks,
    write_bank,
    write_games,
    write_pictures,
)
from lightning_tasks.settings.config_file import read_config
from lightning_tasks.settings.presets import presets

_ENGINE_FILE = Path(__file__).parents[2] / "tests/data/go/v1.17/import/v10/model.bin.gz"
QUICK = dict(zip(WORKLOADS, (QUICK_GO, QUICK_MEMORY, QUICK_VISION, QUICK_LORENZ, QUICK_HANDWRITING), strict=True))
SHORT = {"trainer.limit_train_batches": 3, "trainer.limit_val_batches": 2, "trainer.log_every_n_steps": 1}


def workload_of(preset):
    return Path(preset).stem.partition("-")[0]


def shortened(preset):
    """Settings that keep its recipe, on a tiny network and a few samples. Each stage lasts one epoch."""
    workload, config = workload_of(preset), read_config(presets()[preset], text_levels=0)
    model = config["model"]["init_args"]
    if preset == "go-finetune.yaml":
        own = {"model.init_from": _ENGINE_FILE, "data.path": write_games(), "data.batch_size": 4}
        own["data.val_max_rows"] = 4
    elif preset == "go-distill.yaml":
        own = {"model.teacher": _ENGINE_FILE, "model.kind": "b2c16-bng-rvgl", "data.positions": 40, "data.pos_len": 9}
        own |= {"data.batch_size": 4, "data.val_max_rows": 4}
    elif workload == "go":
        kind = model["kind"] and "b2c16-" + model["kind"].partition("-")[2]
        own = {"model.kind": kind, "data.path": SAMPLE_FILES[0], "data.batch_size": 4, "data.val_max_rows": 4}
        own["data.val_fraction"] = 0.1
    elif preset == "memory-distill.yaml":
        own = QUICK_DISTILL | {"model.distill_steps": 1, "data.batch_size": 1, "data.val_size": 1}
    elif workload == "memory":
        own = QUICK_MEMORY | {"model.language_model": "demo", "model.interval": 32, "model.init_from": None}
        own |= {"data.batch_size": 1, "data.val_size": 2, "data.context_words": 70}
        if "path" in config["data"]["init_args"]:
            own |= dict(option[2:].split("=", 1) for option in own_tasks("mine")) | {"data.tasks": "[mine]"}
            del own["data.context_words"]
    elif workload == "vision":
        own = {"model.name": "small16", "model.network_args": "{width: 4}", "model.pretrained": False}
        own |= {"data.path": write_pictures("pictures"), "data.image_size": 8, "data.batch_size": 4}
        own |= {"data.test_path": write_pictures("test pictures", 2, seed=1)}
        own |= {"data.class_names": None, "data.num_classes": None, "data.val_fraction": 0.2}
    elif workload == "lorenz":
        own = {"data.sites": 8, "data.members": 2, "data.val_members": 2, "data.snapshots": 12, "data.batch_size": 2}
        own |= {"model.network_args": "{passes: 1}"} if model["name"] == "unet" else {"data.spinup": 0}
    else:
        own = {key: value for key, value in QUICK_HANDWRITING.items() if key != "stages"} | {"data.path": write_bank()}
        own |= {"data.num_words": 1, "trainer.val_check_interval": None}
    if "stages" in config:
        own["stages"] = [_one_epoch_of(stage) for stage in config["stages"]]
    one_batch = {"trainer.limit_train_batches": 1, "trainer.limit_val_batches": 1, "trainer.check_val_every_n_epoch": 1}
    return own | one_batch | {"data.num_workers": 0, "trainer.max_steps": max(len(own.get("stages", ())), 2)}


def _one_epoch_of(stage):
    return {key: value for key, value in stage.items() if key not in ("start", "end")} | {"epochs": 1}


def commands_on(workload, run, device):
    """By name, the arguments of each command that takes this workload's run or stands beside it."""
    on = [f"--from={run}", f"--device={device}"]
    scored = [*on, "--trainer.limit_val_batches=1", "--trainer.limit_test_batches=1"]
    commands = {"validate": scored, "test": scored, "predict": [*on, "--trainer.limit_predict_batches=1"], "export": on}
    if workload == "go":
        commands["test"] = [*scored, f"--data.test_path={SAMPLE_FILES[1]}"]
        Path("rows").mkdir(exist_ok=True)
        shutil.copy(SAMPLE_FILES[0], "rows")
        folder = ["-traindir=train", "-datadir=shuffled", "-batch-size=8", "-samples-per-epoch=16"]
        folder += ["-model-kind=b1c6nbt", "-max-epochs-this-instance=1", "-sleep-seconds-per-epoch=0", "-no-compile"]
        commands |= {
            "go export": [run, "model.bin.gz"],
            "go sgf": [write_games(), "--out-dir=game-rows", "--num-processes=1"],
            "go convert": [run, "model.ckpt"],
            "go shuffle": ["rows", "--out-dir=shuffled", "--min-rows=100", "--keep-target-rows=all"],
            "go train": [*folder, "-max-val-samples=8", f"--device={device}"],
        }
    elif workload == "memory":
        commands["memory generate"] = [*on, "--picture=kept.png", " ".join(["the"] * 70)]
        commands["memory chat"] = [*on, "--question=fox?", "--question=owl?", " ".join(["the"] * 70)]
    elif workload == "lorenz":
        commands["lorenz forecast"] = [*on, "--leads=2", "--members=2", "--climate-steps=20"]
        commands["lorenz assimilate"] = [*on, "--iterations=1", "--cycles=2"]
    elif workload == "handwriting":
        Path("texts.txt").write_text("an")
        commands["test"] = [*scored, f"--data.test_path={write_bank('test.json', ['na', 'ea', 'ao'])}"]
        commands["predict"].append("--data.path=texts.txt")
        commands |= {"handwriting write": [*on, "an"], "handwriting record": ["--count=5", "--no-open"]}
    return {name: [*name.split(), *arguments] for name, arguments in commands.items()}


def engine_commands(run, device):
    """Those of Go that need KataGo's engine."""
    play = ["--games=2", "--visits=2", "--threads=1", "--board-size=5"]
    loop = ["--generations=1", "--min-rows=10", "--samples-per-generation=16", "--gate-games=2", "--final-games=2"]
    return {
        "go play": ["go", "play", run, "--threads=1"],
        "go match": ["go", "match", run, "untrained", *play],
        "go loop": ["go", "loop", "base", *play, *loop, "--data.batch_size=8", f"--device={device}"],
    }
