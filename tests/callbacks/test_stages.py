"""Stages on a module that is not ours, under a plain Trainer and under the command."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

import lightning_tasks as lt
from benchmarks.short_runs.results import assert_identical, assert_same_run, checkpoint_of, training_state
from lightning_tasks import InputError
from lightning_tasks.callbacks import SafeCheckpoint, StagedLR, Stages
from lightning_tasks.callbacks.stage_plan import Scores, StopRule, read_stages
from lightning_tasks.core.console import is_first_process
from lightning_tasks.runtime import ranks
from tests.callbacks.staged import Counting, Sized
from tests.processes import Job
from tests.support import quiet_trainer


def train(stages, module=None, more=(), **settings):
    module, stages = module or Counting(), Stages(stages)
    quiet_trainer(**{"max_epochs": stages.epochs} | settings, callbacks=[*more, stages]).fit(module, Sized())
    return module


def own_config(stages, **model):
    config = {"model": {"class_path": f"{Counting.__module__}.Counting", "init_args": model}, "stages": stages}
    Path("own.yaml").write_text(json.dumps(config | {"data": {"class_path": f"{Sized.__module__}.Sized"}}))
    return "--config=own.yaml"


def test_overrides_apply_to_the_base_and_a_stage_without_any_keeps_the_last():
    overrides = [{"data": {"batch_size": 3, "batches": 1}}, {}, {"data": {"batch_size": 4}}, {"data": {}}]
    assert train([{"epochs": 1} | each for each in overrides]).sizes == [3, 3, 4, 4, 2, 2]


def test_a_stage_without_a_rate_holds_the_last_one_and_so_do_further_epochs():
    rates = train([{"epochs": 1, "lr": [0.04, 0.02]}, {"epochs": 1}], max_epochs=3).rates
    assert rates == pytest.approx([0.04, 0.03, 0.02, 0.02, 0.02, 0.02])


def test_staged_lr_scales_the_stages_and_may_not_have_phases_of_its_own():
    assert train([{"epochs": 1, "lr": 0.04}], more=[StagedLR(scale=0.5)]).rates == [0.02, 0.02]
    with pytest.raises(InputError, match=r"staged_lr\.phases"):
        train([{"epochs": 1, "lr": 0.04}], more=[StagedLR([{"lr": 0.1}])])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"end": 2}, {"start": 3, "end": 4}], r"stages\[1\].start: 3 leaves a gap"),
        ([{"end": 2}, {"start": 1, "end": 4}], r"stages\[1\].start: 1 overlaps"),
        ([{"start": 1, "end": 2}], "leaves a gap"),
        ([{"end": 2}, {"end": 2}], r"stages\[1\].end"),
        ([{"end": 1.5}], "whole number"),
        ([{"lr": 0.1}], "no length"),
        ([{"epochs": 2, "end": 3}], "Give one of them"),
        ([{"epochs": 1, "lr": [0.1, 0], "mode": "poly"}], "cannot reach 0"),
        ([{"epochs": 1, "lr": 0.1, "lr_mode": "cos"}], "Did you mean mode"),
        ([{"epochs": 1}, {"epochs": 1, "lr": 0.1}], r"stages\[0\].lr"),
        ([{"epochs": 1, "fresh_optimizer": "no"}], "true or false"),
        ([{"epochs": 1, "stop": {"stale_block": 2}}], "Did you mean stale_blocks"),
        ([{"epochs": 1}, {"epochs": 1, "data": {"batchsize": 2}}], r"stages\[1\].data.batchsize.*mean batch_size"),
        ([{"epochs": 1, "stop": {"monitor": "val/los", "stale_blocks": 1}}], "Did you mean val/loss"),
        ([], "give a list"),
    ],
)
def test_a_bad_stage_is_named(stages, message):
    with pytest.raises(InputError, match=message):
        train(stages)


rates = st.floats(1e-6, 10)
modes = st.sampled_from(["linear", "cos", "poly"])


@given(st.lists(st.tuples(st.integers(1, 50), rates, rates, modes), min_size=1, max_size=5), st.floats(0, 2))
def test_stages_tile_the_run_and_rates_stay_between_their_ends(parts, share):
    plan = read_stages([{"epochs": n, "lr": [first, last], "mode": mode} for n, first, last, mode in parts])
    assert [stage.start for stage in plan] == [sum(part[0] for part in parts[:n]) for n in range(len(parts))]
    for stage, (length, first, last, _) in zip(plan, parts, strict=True):
        assert stage.lr.at(stage.start) == pytest.approx(first)
        rate = stage.lr.at(stage.start + share * length)
        assert min(first, last) * (1 - 1e-6) <= rate <= max(first, last) * (1 + 1e-6)


@pytest.mark.parametrize(
    ("rule", "blocks", "stops_after"),
    [
        ({"stale_blocks": 2}, [[3, 2], [4], [5, 1], [2], [1], [2], [0]], 6),
        ({"stale_blocks": 2}, [[math.nan], [math.nan], [1]], 2),
        ({"stale_blocks": 1}, [[1], [], [2]], 3),
        ({"worse_by_factor": 1.5, "worse_from_epoch": 3}, [[1], [2], [1.4, 9], [1.6]], 4),
    ],
)
def test_the_stop_rule(rule, blocks, stops_after):
    scores, reasons = Scores(), []
    for done, block in enumerate(blocks, start=1):
        for score in block:
            scores.add(score)
        reasons.append(StopRule(**rule).end_block(scores, done))
    assert [reason is None for reason in reasons].index(False) + 1 == stops_after


EARLY = [
    {"epochs": 9, "lr": 0.01, "stop": {"stale_blocks": 2}, "model": {"frozen": True}},
    {"epochs": 2, "lr": [0.04, 0], "data": {"batch_size": 3}, "model": {}}
    | dict.fromkeys(["from_best", "fresh_best", "fresh_optimizer"], True),
]
SCORES = [3.0, 1.0, 2.0, 2.0, 7.0, 8.0]


def test_a_stage_that_ends_early_brings_the_next_forward_from_its_best_weights():
    module = train(EARLY, Counting(scores=SCORES))
    assert module.rates == pytest.approx([0.01] * 8 + [0.04, 0.03, 0.02, 0.01])
    weights, optimizer_entries = zip(*module.epoch_starts, strict=True)
    assert torch.equal(weights[4], weights[2]) and not torch.equal(weights[4], weights[3])
    assert optimizer_entries == (0, 2, 2, 2, 0, 4)


def resume_from_every_epoch(world_size):
    def fit(folder, ckpt_path=None):
        module = Counting(scores=SCORES)
        callbacks = [SafeCheckpoint(f"{folder}/checkpoints", longterm_every_n_steps=1), Stages(EARLY)]
        ddp = {"devices": world_size, "strategy": "ddp"} if world_size > 1 else {}
        trainer = quiet_trainer(max_epochs=11, callbacks=callbacks, enable_checkpointing=True, **ddp)
        trainer.fit(module, Sized(batches=2 * world_size), ckpt_path=ckpt_path)
        ranks.largest(0)
        return module

    thawed = ranks.gather(fit("unbroken").body[0].weight.detach())
    assert torch.equal(thawed[0], thawed[-1]) and not torch.equal(thawed[0], Counting().body[0].weight)
    for step in range(2, 12, 2):
        if is_first_process():
            shutil.copytree("unbroken", f"from-{step}")
        ranks.largest(0)
        fit(f"from-{step}", f"from-{step}/checkpoints/longterm-step-{step:09d}.ckpt")
        assert_identical(*(training_state(checkpoint_of(name)) for name in (f"from-{step}", "unbroken")))


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_stock_loaders_resume_exactly_across_an_edge_and_thawed_weights_stay_in_step(world_size):
    Job(resume_from_every_epoch, world_size, ranks=world_size).finish()


def test_the_command_ends_with_the_stages_and_keeps_each_best(command):
    options = ["fit", own_config(EARLY, scores=SCORES)]
    assert "Stage 1 ends after 4 epochs: val/loss has not improved for 2 epochs" in command(*options).out
    steps = [checkpoint_of("runs/own", name)["global_step"] for name in ("best-stage-1", "best", "last")]
    assert steps == [4, 10, 12]
    assert "is finished, at step 12" in command(*options).out
    command(*options, "--name=extended", "--trainer.max_epochs=4")
    command(*options, "--name=extended")
    assert_same_run("runs/extended", "runs/own")


def test_a_rule_in_the_last_stage_ends_the_run(command):
    for limit in ([], ["--trainer.max_steps=100"]):
        options = ["fit", own_config(EARLY[:1], scores=SCORES), f"--name=run{len(limit)}", *limit]
        assert "Finished at step 8" in command(*options).out
        assert "is finished" in command(*options).out


def test_what_is_typed_beats_the_stages(command):
    def stages(*options):
        return yaml.safe_load(command("fit", "--config=vision.yaml", "--print_config", *options).out)["stages"]

    assert [stage.get("data") for stage in stages("--data.image_size=20")] == [{}, None, {}]
    assert stages("--model.lr=1")[1]["lr"] == pytest.approx([1, 0.7])
    (small,) = stages("--stages=small")
    assert (small["epochs"], small["data"]) == (3, {"image_size": 16})
    assert stages("--stages=null") is None
    assert "Did you mean small" in command("fit", "--config=vision.yaml", "--stages=smal", expect=2).err
    assert "whole list" in command("fit", "--config=vision.yaml", "--stages.0.epochs=2", expect=2).err
    with pytest.raises(InputError, match=r"staged_lr\.phases: stages gives the rate too"):
        lt.fit("vision.yaml", {"staged_lr.phases": [{"lr": 0.1}]})


def test_epochs_at_a_rate_of_zero_are_warned_of(command):
    options = ["fit", own_config([{"epochs": 1, "lr": [0.1, 0]}])]
    assert "learn nothing" not in command(*options).err
    assert "learn nothing" in command(*options, "--trainer.max_epochs=2").err
