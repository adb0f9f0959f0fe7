import json
from pathlib import Path

import pytest
import torch

from benchmarks.short_runs.results import weights_differ
from lightning_tasks import GoTask, InputError
from tests.support import DATA

TRAINED = DATA / "go/export/trained-b2c16-swa/model.ckpt"


@pytest.fixture
def saved():
    return torch.load(TRAINED, weights_only=True)


def task_from(checkpoint, **settings):
    torch.save(checkpoint, "edited.ckpt")
    return GoTask(init_from="edited.ckpt", **settings)


def test_wrapper_prefixes_and_obsolete_keys_are_dropped(saved):
    expected = GoTask(init_from=TRAINED).state_dict()
    saved["model"] = {f"_orig_mod.module.{key}": value for key, value in saved["model"].items()}
    saved["model"]["module.value_head.score_belief_offset_vector"] = torch.zeros(3)
    assert not weights_differ(expected, task_from(saved).state_dict())


def test_the_config_may_lie_beside_the_file(saved):
    config = saved.pop("config")
    with pytest.raises(InputError, match=r"model\.config\.json"):
        task_from(saved)
    Path("model.config.json").write_text(json.dumps(config), encoding="utf-16")
    assert task_from(saved).network.config == config


def test_counters_are_taken_over_only_on_request(saved):
    assert GoTask(init_from=TRAINED).initial_samples == 0
    task = GoTask(init_from=TRAINED, init_counters=True)
    assert task.initial_samples == saved["train_state"]["global_step_samples"] > 0
    assert task.weight_norm_baselines == {"normal": saved["train_state"]["modelnorm_normal_baseline"]}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda saved: saved["config"].update(use_trunk_gates=True), "config key use_trunk_gates: not implemented"),
        (lambda saved: saved["model"].pop("linear_global.weight"), "does not fit .*linear_global.weight"),
        (lambda saved: saved["model"]["linear_global.weight"].fill_(torch.nan), "is not finite"),
        (lambda saved: saved.pop("model"), "holds no Go network"),
    ],
)
def test_an_unusable_checkpoint_is_refused(saved, edit, message):
    edit(saved)
    with pytest.raises(InputError, match=f"edited.ckpt: .*{message}"):
        task_from(saved)


def test_asking_for_an_average_that_is_not_there(saved):
    del saved["swa_model"]
    with pytest.raises(InputError, match="no averaged weights"):
        task_from(saved, init_weights="averaged")


class MakesAFile:
    def __reduce__(self):
        return Path.touch, (Path("was-run"),)


def test_code_in_a_checkpoint_is_not_run(saved):
    with pytest.raises(InputError, match="can run code"):
        task_from(saved | {"extra": MakesAFile()})
    assert not Path("was-run").exists()
