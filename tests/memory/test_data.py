import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.short_runs.inputs import write_task
from lightning_tasks import InputError
from lightning_tasks.datamodules import MemoryDataModule
from lightning_tasks.datamodules.memory.answer_metrics import METRICS, score_answer
from lightning_tasks.datamodules.memory.files import read_task
from lightning_tasks.datamodules.memory.prompts import Prompt, Scoring
from lightning_tasks.memory.language_model import LanguageModel, without_middle


def served(loader):
    return [prompt for batch in loader for prompt in batch]


def test_validation_is_fixed_and_shares_no_context_with_training():
    write_task("tasks/hotpotqa.jsonl", 40)
    data = MemoryDataModule("tasks", batch_size=None, seed=1)
    training, validation = next(iter(data.train_dataloader())), served(data.val_dataloader())
    assert len(training) + len(validation) == 40 and 4 < len(validation) < 20
    assert not {prompt.number // 2 for prompt in training} & {prompt.number // 2 for prompt in validation}
    few = [served(MemoryDataModule("tasks", val_size=4, seed=seed).val_dataloader()) for seed in (1, 2)]
    assert few[0] == few[1] and set(few[0]) < set(validation)
    assert [prompt.number for prompt in served(data.predict_dataloader())] == list(range(40))


def test_a_generation_draws_tasks_and_prompts_without_replacement():
    for task in ("hotpotqa", "qasper", "Musique_E"):
        write_task(f"LongBench/data/{task}.JSONL")
    batches = list(MemoryDataModule("LongBench", batch_size=3, tasks_per_generation=2).train_dataloader())
    assert {(len(set(batch)), len({prompt.task for prompt in batch})) for batch in batches} == {(6, 2)}
    assert len({tuple(batch) for batch in batches}) == 10
    other = MemoryDataModule("LongBench", tasks="lb/hotpotqa", val_tasks=["hotpotqa", "qasper"])
    held = {
        task: {p.number for p in served(other.val_dataloader()) if p.task == task} for task in other.config.val_tasks
    }
    assert held["hotpotqa"] == held["qasper"] and not held["qasper"] & {
        p.number for p in served(other.train_dataloader())
    }


@pytest.mark.parametrize("task", ["demo", "passkey", "key_values"])
def test_generated_prompts_hold_their_answer_and_differ_between_the_splits(task):
    data = MemoryDataModule(generated=task, context_words=100, val_size=30, batch_size=3)
    splits = [served(loader) for loader in (data.train_dataloader(), data.val_dataloader(), data.test_dataloader())]
    assert len({prompt.text for prompts in splits for prompt in prompts}) == 90
    for prompt in splits[0]:
        assert prompt.answers[0] in prompt.evidence and prompt.evidence in prompt.text
        assert 100 < len(prompt.text.split()) < 125


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_reads_like_a_clean_one(encoding):
    clean = write_task("clean/qasper.jsonl", context="第一\u2028第二 {input}")
    other = Path("мои данные/qasper.jsonl")
    other.parent.mkdir()
    other.write_bytes(clean.read_text(encoding="utf-8").replace("\n", "\r\n\r\n").encode(encoding))
    prompts = [served(MemoryDataModule(path).predict_dataloader()) for path in (clean, other)]
    assert prompts[0] == prompts[1] and prompts[0][0].text.startswith("第一\u2028第二 {input}\n")


@given(st.text(min_size=1).filter(str.strip), st.text(), st.booleans())
def test_any_text_arrives_in_the_template_as_it_is(tmp_path_factory, context, question, escaped):
    path = tmp_path_factory.mktemp("task") / "own.jsonl"
    path.write_text(json.dumps({"context": context, "input": question}, ensure_ascii=escaped), encoding="utf-8")
    (item,) = read_task(path, "own", "{x} {context}|{input}", Scoring("f1", 1), needs_answers=False)
    assert item.prompt.text == f"{{x}} {context}|{question}"


@given(st.sampled_from(METRICS), st.text("ab1 .\n#"), st.text("ab1 .\n#"))
def test_scores_lie_between_0_and_1(metric, prediction, answer):
    assert 0 <= score_answer(prediction, [answer], Scoring(metric, 1), ["a", "ab", answer]) <= 1


def test_a_long_sentence_is_scored():
    words = " ".join(map(str, range(1200)))
    assert score_answer(words, [words], Scoring("rouge_l", 1)) == pytest.approx(1)


@given(st.integers(0, 40), st.integers(1, 40))
def test_middle_truncation_is_exact(length, limit):
    tokens = without_middle(list(range(length)), limit)
    assert len(tokens) == min(length, limit) and tokens == sorted(set(tokens))
    assert set(range(min(limit // 2, length))) | set(range(max(length - limit // 2, 0), length)) <= set(tokens)


def test_a_prompt_gets_its_start_token_its_limit_and_the_chat_template():
    model, prompt = (
        LanguageModel("demo"),
        Prompt("own", 0, "fox=red " + "hill " * 50 + "fox?", ("red",), Scoring("f1", 4)),
    )
    tokens = model.request(prompt._replace(max_tokens=9)).tokens
    assert model.tokenizer.decode(tokens) == "<start> fox=red hill hill fox?"
    with pytest.raises(InputError, match="chat_template: demo has none"):
        model.request(prompt._replace(uses_chat_template=True))
    model.tokenizer.chat_template = "gate {{ messages[0].content }} {{ 'barn ' if add_generation_prompt }}"
    request = model.request(prompt._replace(uses_chat_template=True, text="rain", lead="lake"), forces_answer=True)
    assert (model.decode(request.tokens), model.decode(request.forced)) == ("gate rain barn lake", "red")


GOOD = '{"context": "a", "input": "b", "answers": ["1"]}\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("qasper", GOOD + "\n{oops\n", "qasper.jsonl, line 3: is not JSON"),
        ("qasper", GOOD + "[1]", "line 2: is not a JSON object"),
        ("qasper", '{"text": "a"}', 'line 1: needs text as "context"'),
        ("qasper", '{"context": "a", "question": "b"}', 'line 1: has no "input"'),
        ("qasper", '{"context": "a", "input": ""}', 'line 1: has no "answers"'),
        ("qasper", GOOD.replace('"1"', "{}"), 'line 1: "answers" must be a list of texts'),
        ("qasper", "\n", "is empty"),
        ("qasper", GOOD * 2, "has one context"),
        ("trec", GOOD, 'line 1: has no "all_classes"'),
        ("passage_count", GOOD.replace("1", "one"), "line 1: has an answer without digits"),
        ("mine", GOOD, "mine is not a task of LongBench.*data.metrics"),
    ],
)
def test_a_bad_file_is_named_with_its_line(name, text, message):
    Path(f"{name}.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        MemoryDataModule(f"{name}.jsonl").check_input("fit")


@pytest.mark.parametrize(
    ("key", "content", "message"),
    [
        ("reference_path", {"lb/trec": {}}, "has no score for each prompt of qasper"),
        ("reference_path", {"lb/qasper": {"0": 1}}, "prompt 1 of qasper is missing"),
        ("reference_path", {"qasper": {"0": 50}}, "prompt 0 of qasper is 50, not a number from 0 to 1"),
        ("reference_path", {"qasper": dict.fromkeys(range(12), 0)}, "all scores of qasper are 0"),
        ("templates_path", {"trec": "{context}"}, "has no template for qasper"),
        ("templates_path", {"qasper": "{text}"}, "the template of qasper must"),
        ("templates_path", ["{context}"], "is not a JSON object"),
    ],
)
def test_bad_references_and_templates(key, content, message):
    Path("given.json").write_text(json.dumps(content))
    with pytest.raises(InputError, match=f"given.json: .*{message}"):
        MemoryDataModule(write_task("qasper.jsonl"), **{key: "given.json"}).check_input("fit")
