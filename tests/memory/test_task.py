"""Evolution through the command and through a plain Trainer."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import lightning_tasks as lt
from benchmarks.short_runs.inputs import own_tasks
from benchmarks.short_runs.results import assert_identical, checkpoint_of, metric_lines
from lightning_tasks import MemoryTask
from lightning_tasks.cli.main import main
from lightning_tasks.datamodules import MemoryDataModule
from lightning_tasks.datamodules.memory.generated import generated_prompt
from lightning_tasks.datamodules.memory.prompts import Prompt
from lightning_tasks.memory import DEMO_MODEL, FullCache, MemoryPolicy, evicting
from lightning_tasks.memory.demo import train_demo_model
from lightning_tasks.memory.evaluator import Evaluator, standard_error
from lightning_tasks.memory.evolved.generation import task_fitness
from tests.memory.support import arrays, quick, tiny_llama
from tests.processes import Job, ddp_options
from tests.support import quiet_trainer

pytestmark = pytest.mark.slow
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def curve(run, name):
    return [line[name] for line in metric_lines(f"runs/{run}") if name in line]


def search_of(run, name="last"):
    return {
        key.removeprefix("search."): value for key, value in checkpoint_of(f"runs/{run}", name)["state_dict"].items()
    }


def test_a_plain_trainer_and_default_arguments_are_enough(capsys):
    trainer = quiet_trainer(fast_dev_run=True)
    trainer.fit(MemoryTask(), MemoryDataModule())
    assert trainer.global_step == 1 and 0 < trainer.callback_metrics["val/score"] <= 1
    assert capsys.readouterr() == ("", "")


@pytest.mark.figures
def test_the_preset_learns_and_its_result_can_be_used(command):
    ending = command("fit", "--config=memory.yaml", "--trainer.max_steps=12", "--data.val_size=128", "--name=a").out
    assert "demonstration" in ending and "kept.png" in ending and len(curve("a", "train/loss")) == 12
    table = command("test", "--from=runs/a").out
    assert all(f"\n  {title} " in table for title in ("evolved", "full cache", "recency", "H2O", "L2"))
    line = metric_lines("runs/a")[-1]
    assert (
        line["test/full/score"]
        >= line["test/score"]
        > 0.7
        > max(line[f"test/{n}/score"] for n in ("recency", "h2o", "l2"))
    )
    assert {line[f"test/{name}cache_size"] for name in ("", "recency/", "h2o/", "l2/")} == {16}
    assert line["test/peak_bytes"] / line["test/full/peak_bytes"] == pytest.approx(48 / 129)

    command("predict", "--from=runs/a")
    predictions = [json.loads(text) for text in Path("runs/a/predictions.jsonl").read_text().splitlines()]
    assert np.mean([found["pred"] in found["answers"] for found in predictions]) == line["test/score"]
    prompts = next(iter(MemoryDataModule().test_dataloader()))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(DEMO_MODEL), AutoTokenizer.from_pretrained(DEMO_MODEL)
    with evicting(model, MemoryPolicy.load("runs/a")):
        output = model.generate(**tokenizer([prompt.text for prompt in prompts], return_tensors="pt"), max_new_tokens=1)
    assert tokenizer.batch_decode(output[:, -1:]) == [found["pred"] for found in predictions[: len(prompts)]]

    command("export", "--from=runs/a", "--out=small.safetensors")
    for source in ("runs/a", "small.safetensors"):
        outcome = command("memory", "generate", prompts[0].text, "--from", source, "--picture=kept.png")
        assert outcome.out == predictions[0]["pred"] + "\n" and "Cache at the end: 17" in outcome.err
    assert Path("kept.png").stat().st_size and MemoryPolicy.load("small.safetensors", cache_size=4).cache_size == 4
    command("export", "--from=runs/a", "--out=scorer.onnx")
    features = torch.randn(3, 9, 25)
    (scores,) = onnxruntime.InferenceSession("scorer.onnx").run(None, {"features": features.numpy()})
    assert_close(torch.from_numpy(scores), lt.load("runs/a")(features))


def test_the_demonstration_model_can_be_made_again():
    assert 0 <= train_demo_model(Path("again"), steps=4) <= 1
    for name in ("config.json", "tokenizer.json"):
        made, shipped = (json.loads((folder / name).read_text()) for folder in (Path("again"), DEMO_MODEL))
        assert made | {"transformers_version": None} == shipped | {"transformers_version": None}


@pytest.mark.parametrize(
    ("population", "variants"),
    [(8, [(1, 4, 32768), (1, 1, 1), (2, 1, 32768), (2, 4, 32768)]), (2, [(4, 1, 32768)])],
    ids=["slices and two ranks", "four ranks on two individuals"],
)
def test_the_fitness_does_not_depend_on_how_the_work_is_shared(population, variants):
    settings = {"selection": "threshold", "sigma": 0.3, "sparsity_weight": 0.01, "population": population}
    settings |= {"statistics_from": "both", "statistics_freeze_after": 2}
    options = ["fit", *quick(*own_tasks("first", "second"), steps=3, data__batch_size=3)]
    options += [f"--model.{key}={value}" for key, value in settings.items()]
    assert main([*options, "--name=alone"]) == 0
    assert min(curve("alone", "train/fitness_std")) > 0
    for number, (ranks, slices, tokens) in enumerate(variants):
        own = [f"--name={number}", f"--model.population_slices={slices}", f"--model.batch_tokens={tokens}"]
        Job(main, [*options, *own, *ddp_options(ranks)], ranks=ranks).finish()
        for line, expected in zip(metric_lines(f"runs/{number}"), metric_lines("runs/alone"), strict=True):
            assert line == pytest.approx(expected, rel=1e-6)
        assert_close(search_of(number), search_of("alone"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_patience_stops_after_more_than_so_many_stale_validations(ranks):
    options = quick("--name=a", steps=40, model__patience=1, model__cache_size=200)
    Job(main, ["fit", *options, *ddp_options(ranks)], ranks=ranks).finish()
    assert curve("a", "val/loss") == pytest.approx([0, 0, 0], abs=1e-6)
    assert checkpoint_of("runs/a", "best")["global_step"] == 2


def test_references_are_computed_once_or_taken_from_the_file(command, monkeypatch):
    asked, run = [], Evaluator.run

    def spy(self, policy, prompts, *individuals):
        asked.extend(prompts if isinstance(policy, FullCache) else ())
        return run(self, policy, prompts, *individuals)

    monkeypatch.setattr(Evaluator, "run", spy)
    options = [*own_tasks("own"), "--data.batch_size=null"]
    for steps in (2, 4):
        command("fit", *quick(*options, "--name=computed", steps=steps))
    command("validate", "--from=runs/computed")
    assert sorted(prompt.number for prompt in asked) == list(range(12))
    Path("half.json").write_text(json.dumps({"lb/own": dict.fromkeys(range(12), 0.5)}))
    command("fit", *quick(*options, "--name=given", "--data.reference_path=half.json"))
    assert len(asked) == 12
    assert curve("given", "train/fitness_mean") == pytest.approx(2 * np.array(curve("given", "train/score")))


@pytest.mark.parametrize("references", [None, np.zeros(2)])
def test_without_a_usable_reference_the_fitness_is_the_score(references):
    assert task_fitness(np.array([0.0, 1.0]), [Prompt("own", 0, "", (), None)] * 2, references) == {"own": 0.5}


def test_statistics_begin_as_the_full_caches_and_freeze(command):
    one_prompt = 2 * 2 * (32 + 64 + 96 + 128)
    capped = 2 * 2 * (32 + 3 * 48)
    counts = {"solution": 4 * capped, "population": 3 * 16 * capped, "both": 52 * capped}
    for source, count in counts.items():
        settings = {"model__statistics_freeze_after": 3, "model__statistics_every": 2, "model__statistics_from": source}
        command("fit", *quick(f"--name={source}", steps=5, **settings))
        assert set(search_of(source)["statistics"][0].tolist()) == {4 * one_prompt + count}
    command("fit", *quick("--name=best", steps=1, model__statistics_from="population", model__statistics_merge="best"))
    assert search_of("best")["statistics"][0, 0] == 4 * one_prompt + 4 * capped
    assert search_of("best")["best_statistics"][0, 0] == 4 * one_prompt
    assert_close(MemoryPolicy.load("runs/best", evaluate="best").mean, search_of("best")["best_statistics"][1])


def test_the_best_member_is_scored_again_on_each_generations_prompts():
    task = MemoryTask(scorer="mlp", population=4, evaluate="best", selection="top_k", cache_size=16)
    task.search.best_fitness = 7.0  # as if on easier prompts
    quiet_trainer(max_steps=1, limit_val_batches=0).fit(task, MemoryDataModule(batch_size=8))
    assert task.search.best_fitness <= 1 and task.policy.parameters.any()


def test_auxiliary_losses_keep_their_weights_and_are_steered(command):
    settings = {"sparsity_weight": 0.01, "l2_weight": 3, "sparsity_target": 5, "l2_target": 1, "adapt_every": 2}
    command("fit", *quick("--name=a", *(f"--model.{key}={value}" for key, value in settings.items()), steps=5))
    logged = {key: np.array(curve("a", f"train/{key}")) for key in ("sparsity", "l2", "sparsity_weight", "l2_weight")}
    expected = logged["sparsity"] * logged["sparsity_weight"] + logged["l2"] * logged["l2_weight"]
    assert curve("a", "train/aux_loss") == pytest.approx(expected)
    assert logged["sparsity_weight"] == pytest.approx(0.01 * np.exp(0.05 * np.array([0, 0, 1, 1, 2])), rel=1e-4)
    unsteered = 0.01 * (4 * 16 + 17) / 5 + 3 * float(search_of("a")["mean"].square().mean())
    assert curve("a", "val/aux_loss")[-1] == pytest.approx(unsteered)
    assert logged["l2_weight"][-1] < 3 and logged["l2"][0] == pytest.approx(0.065**2, rel=0.1)


def test_clipping_and_the_first_range_take_effect(command):
    command("fit", *quick("--name=a", model__clip="[-0.02, 0.03]", model__init_range="[0.01, 0.02]"))
    best, mean = search_of("a")["best_member"], search_of("a")["mean"]
    assert (best.min().item(), best.max().item()) == pytest.approx((-0.02, 0.03)) and mean.max() <= 0.03 + 1e-7
    assert MemoryTask(scorer="mlp", init_range=(0.01, 0.02)).policy.parameters.min() >= 0.01


def test_a_later_run_takes_the_whole_search_and_the_winning_candidate_is_used(command):
    command("fit", *quick("--name=first", model__decompose_every=1, model__sharing="per_layer"))
    assert_identical(MemoryTask(init_from="runs/first").search.state_dict(), lt.load("runs/first").search.state_dict())
    later = ["--config=memory.yaml", "--model.init_from=runs/first", "--data.val_size=16", "--trainer.max_steps=1"]
    command("fit", *later, "--name=larger", "--model.population=6")
    assert curve("larger", "search/generation") == [3]
    assert_identical(search_of("larger")["statistics"], search_of("first")["statistics"])

    command("fit", *later, "--name=chosen", "--model.candidates=9", "--model.measure=likelihood")
    line, chosen = metric_lines("runs/chosen")[0], search_of("chosen")
    assert (
        line[f"candidates/{line['candidates/winner']:.0f}/fitness"]
        == line["train/fitness_best"]
        > line["candidates/0/fitness"]
    )
    assert torch.equal(chosen["mean"], search_of("first")["mean"])
    shutil.rmtree("runs/first")
    assert torch.equal(MemoryPolicy.load("runs/chosen").parameters, chosen["best_member"])
    command("validate", "--from=runs/chosen")
    assert len(set(curve("chosen", "val/score"))) == 1


def test_stages_add_tasks_and_details_are_logged(command):
    stages = [{"epochs": 1, "data": {"tasks": ["first"]}}, {"epochs": 1, "data": {}, "model": {"cache_size": 8}}]
    options = ["--model.cache_details=true", "--model.cache_details_per_task=true", "--data.train_eval_size=2"]
    command(
        "fit", *quick(*own_tasks("first", "second"), *options, "--name=a", f"--stages={json.dumps(stages)}", steps=4)
    )
    assert curve("a", "val/cache_size") == curve("a", "val/layer_1/cache_size") == [16, 8]
    assert curve("a", "val/overall/kept_indices_min") == [0, 0] and len(curve("a", "train_eval/score")) == 2
    assert len(curve("a", "val/second/layer_0/scores_std")) == 1 and len(curve("a", "train/second/fitness_best")) == 2


def write_original(path, case, individuals=32):
    """With the keys, shapes and NumPy number that evo-memory saves."""
    size = len(case["params"])
    state = dict.fromkeys(("mean", "best_member"), case["params"]) | {"sample_D": torch.ones(size)}
    state |= dict.fromkeys(("C", "sample_C", "sample_B"), torch.eye(size))
    state |= dict.fromkeys(("evo_path_c", "evo_path_sigma"), torch.full((size,), 0.1))
    state |= dict.fromkeys("xy", torch.zeros(individuals, size)) | {"g": torch.tensor(7.0), "sigma": torch.tensor(0.03)}
    statistics = {"mean": case["mean"], "var": case["var"], "num": torch.full((17,), 99)}
    for name, value in statistics.items():
        state[f"stored_buffers_to_save.token_embedding_0_output_{name}"] = value.view(1, 1, 1, 17)
        state[f"stored_buffers_to_save.token_embedding_0_online_new_output_{name}"] = 0 * value.view(1, 1, 1, 17)
    state = {f"_orig_mod.{key}": value for key, value in (state | {"best_fitness": torch.tensor(1.1)}).items()}
    torch.save({"evolution_state": state, "iter_num": 7, "best_val_loss": np.float64(1.02)}, path)


def test_the_originals_checkpoints_are_read(command):
    case, model = arrays("generate_short"), tiny_llama()
    write_original("ckpt.pt", case)
    assert MemoryPolicy.load("ckpt.pt").interval == 512
    with evicting(model, MemoryPolicy.load("ckpt.pt", interval=32)):
        output = model.generate(case["input_ids"].reshape(1, -1).long(), max_new_tokens=12)
    assert output[0, -12:].tolist() == case["tokens"].tolist()

    write_original("mlp.pt", arrays("policy_mlp_topk"))
    command("fit", *quick("--name=a", model__init_from="mlp.pt", model__scorer="bam"))
    assert curve("a", "search/generation") == [8, 9] and search_of("a")["statistics"][0, 0] == 99
    assert curve("a", "search/sigma")[0] == pytest.approx(0.03, rel=0.05)
    assert "--model.language_model" in command("memory", "generate", "fox?", "--from=mlp.pt", expect=2).err
    assert command("memory", "generate", "fox=red fox?", "--from=mlp.pt", "--model.language_model=demo").out == "red\n"
    write_original("odd.pt", case | {"params": torch.zeros(9)})
    torch.save({"weights": torch.zeros(2)}, "other.pt")
    for name, message in (("odd.pt", "holds 9 parameters"), ("other.pt", "holds no evolved policy")):
        with pytest.raises(lt.InputError, match=f"{name}: {message}"):
            MemoryPolicy.load(name)


def test_an_export_prunes_as_its_run_does_and_each_setting_can_be_overridden(command):
    command("fit", *quick("--name=a", model__selection="threshold", model__threshold_shift=99))
    command("export", "--from=runs/a", "--out=a.safetensors")
    generate = ("memory", "generate", "hill " * 64, "--from=a.safetensors")
    assert "end: 2." in command(*generate).err
    assert "end: 17." in command(*generate, "--model.selection=top_k").err
    assert "end: 65." in command(*generate, "--model.cache_size=null", "--model.threshold_shift=-99").err
    assert MemoryTask(init_from="runs/a").policy.design == MemoryPolicy.load("a.safetensors").design


def test_a_model_in_a_folder_is_found_again_from_elsewhere(command, monkeypatch):
    shutil.copytree(DEMO_MODEL, "my model")
    command("fit", *quick("--name=a", "--model.language_model=my model", "--trainer.precision=bf16-mixed"))
    monkeypatch.chdir("runs")
    assert "my model" in command("validate", "--from=a").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--model.language_model=./no/such/model"], "model.language_model: ./no/such/model cannot be found"),
        (["--model.population=3", *ddp_options(2)], "model.population: 3 individuals do not fit 2 ranks"),
        (["--model.population_slices=3"], "model.population_slices: 3 must divide"),
        (["--model.scorer=bam", "--model.bam_width=999"], "limited to 40,000"),
        (
            ["--data.path=tasks", "--model.language_model=demo", "--data.tasks=owl"],
            "data.tasks: tasks has no owl.jsonl. Did you mean own?",
        ),
        (
            ["--data.path=tasks", "--model.language_model=demo", "--data.metrics={own: f1, owl: code}"],
            "data.metrics.owl: there is no such task",
        ),
        (["--data.max_tokens=2"], "data.max_tokens"),
    ],
)
def test_bad_settings_are_named_before_anything_is_written(command, options, message):
    own_tasks("own")
    assert message in command("fit", *quick(*options), expect=2).err
    assert not Path("runs").exists()


@pytest.mark.download(SMOLLM2)
def test_a_real_model_finds_a_code_in_plain_text_and_in_its_chat_template():
    task = MemoryTask(SMOLLM2, interval=32, scorer="mlp")
    for chat in (False, True):
        batch = MemoryDataModule(generated="passkey", context_words=40, chat_template=chat).examples("validate")
        assert task.predict_step(batch)[0]["score"] == 1


def test_tasks_with_one_prompt_each_have_a_standard_error():
    prompts = [generated_prompt("demo", 0, None, np.random.default_rng(0))._replace(task=task) for task in "abc"]
    assert standard_error(np.array([1.0, 0.0, 0.0]), prompts) == pytest.approx(1 / 3)
