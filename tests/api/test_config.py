"""Configs as people write and save them."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lightning_tasks import InputError
from lightning_tasks.callbacks.phases import Piecewise
from lightning_tasks.go import recipe
from lightning_tasks.go.architecture import Architecture
from lightning_tasks.go.kinds import config_for_kind
from lightning_tasks.settings.config_file import MAX_CONFIG_BYTES
from lightning_tasks.settings.options import CALLBACK_SECTIONS, ConfigSources, flat
from lightning_tasks.settings.presets import presets
from lightning_tasks.settings.settings import Settings

TEXT = (
    "# données\nname: café\nmodel:\n  class_path: GoTask\n  init_args:\n    kind: b4c32\ntrainer:\n  max_steps: 1e6\n"
)


def resolve(*configs, **overrides):
    return Settings(ConfigSources.of(configs, [(key.replace("__", "."), v) for key, v in overrides.items()]).options)


def on_top_of_go(text):
    Path("mine.yaml").write_text(text)
    return resolve("go.yaml", "mine.yaml")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252"])
def test_any_encoding_and_line_ending(encoding, newline):
    Path("моя настройка.YAML").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    settings = resolve("моя настройка.YAML")
    assert (settings.name, settings.sections["model"].values["kind"]) == ("café", "b4c32")
    assert settings.sections["trainer"].values["max_steps"] == 1_000_000


@given(st.integers(2, 9999), st.integers(0, 6), st.sampled_from(["{0}e{1}", "{0}.0E+{1}", "{2:_}", "{2}.0"]))
def test_a_count_may_be_written_in_any_way(digits, exponent, form):
    count = digits * 10**exponent
    value = resolve("go.yaml", swa__period_samples=form.format(digits, exponent, count)).sections["swa"].values
    assert value["period_samples"] == count and isinstance(value["period_samples"], int)


@pytest.mark.slow
@given(st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=12))
def test_any_path_comes_back_from_the_written_config(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp("config")
    settings = resolve("go.yaml", data__path=f"/data/a{name.replace('/', '')}")
    (folder / "config.yaml").write_text(settings.as_yaml(), encoding="utf-8")
    again = resolve(folder / "config.yaml")
    assert again.config() == settings.config()
    assert again.sections["data"].values["path"] == f"/data/a{name.replace('/', '')}"


SHARED = (
    *(f"data.{name}" for name in ("path", "val_path", "test_path", "val_fraction", "batch_size", "val_batch_size")),
    *("data.num_workers", "data.seed", "model.init_from", "model.init_weights"),
)


@pytest.mark.parametrize("name", presets())
def test_every_preset_builds_has_the_shared_options_and_its_written_config_is_the_same(name):
    settings = resolve(name)
    assert settings.build("data") and set(SHARED) <= flat(settings.config()).keys()
    assert len(settings.build_callbacks()) == len(settings.sections.keys() & CALLBACK_SECTIONS) + bool(settings.stages)
    needs_none = name == "handwriting-paper.yaml" or name.startswith("memory")  # their tasks set their own steps
    assert bool(settings.build_callbacks()) != needs_none
    Path("config.yaml").write_text(settings.as_yaml())
    assert resolve("config.yaml").config() == settings.config()


def test_the_full_size_preset_has_katagos_schedules():
    sections = resolve("go-b18c384nbt.yaml").sections
    arch = Architecture.from_config(config_for_kind(sections["model"].values["kind"]))
    for key, expected in (("scale", recipe.automatic_scale_phases()), ("warmup", recipe.warmup_phases(arch))):
        assert (
            Piecewise(key, sections["staged_lr"].values[key], "factor").phases
            == Piecewise(key, expected, "factor").phases
        )


def test_scalars_are_read_by_their_settings_type():
    settings = on_top_of_go("name: no\ntime_limit: 11:30:00\ndata: {shuffle: no, path: 2024}\nstaged_lr: {scale: 1e-3}")
    assert (settings.name, settings.time_limit) == ("no", 41400)
    assert settings.sections["data"].values["shuffle"] is False
    assert settings.sections["data"].values["path"] == str(Path("2024").absolute())
    assert settings.sections["staged_lr"].values["scale"] == 0.001


@pytest.mark.parametrize(
    "text",
    [
        "lookahead: {k: 9}",
        "lookahead.k: 9",
        "lookahead: {init_args: {k: 9}}",
        "lookahead: {class_path: lightning_tasks.callbacks.Lookahead, init_args: {k: 9}}",
        "lookahead: {<<: {k: 8}, k: 9}",
        "lookahead: section.yaml",
        json.dumps({"lookahead": {"k": 9}}),
    ],
)
def test_a_later_config_merges_into_a_callback(text):
    Path("section.yaml").write_text("k: 9")
    values = on_top_of_go(text).sections["lookahead"].values
    assert values["k"] == 9 and values["scale_lr"] is True


def test_a_list_is_read_by_its_settings_type():
    Path("mine.yaml").write_text("data:\n  class_names:\n    - 010\n    - no\n    - 1.10\n    - a, b\n")
    assert resolve("vision.yaml", "mine.yaml").sections["data"].values["class_names"] == ["010", "no", "1.10", "a, b"]
    Path("mine.yaml").write_text("data: {path: a.npy, periodic: [yes, no], state_shape: [1, 1_0, 4]}")
    values = resolve("lorenz.yaml", "mine.yaml").sections["data"].values
    assert (values["periodic"], values["state_shape"]) == ([True, False], [1, 10, 4])


def test_callbacks_are_switched_off_and_on():
    settings = resolve("go.yaml", lookahead=None, brenorm="null", ema__decay="0.9")
    names = [type(callback).__name__ for callback in settings.build_callbacks()]
    assert names == ["StagedLR", "AdaptiveWeightDecay", "SWASnapshots", "EMA"]
    assert settings.sections["swa"].values["validate"] is False


def test_a_typed_length_replaces_the_configs_in_either_unit():
    values = resolve("go.yaml", trainer__max_epochs=100).sections["trainer"].values
    assert (values["max_epochs"], values["max_steps"]) == (100, -1)
    values = resolve("go.yaml", trainer__max_epochs=100, trainer__max_steps=7).sections["trainer"].values
    assert (values["max_epochs"], values["max_steps"]) == (100, 7)


def test_an_existing_file_wins_over_a_preset():
    Path("go.yaml").write_text(TEXT)
    assert resolve("go.yaml").name == "café"
    assert resolve("GO").name is None


LAUGHS = "name: [&a0 [1, 1]" + "".join(f", &a{n + 1} [*a{n}, *a{n}]" for n in range(40)) + "]"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  kind: b2c16\n  kind: b4c32", "mine.yaml, line 3: model.kind is already set on line 2"),
        ("model: {kind: b2c16, init_args: {kind: b4c32}}", "mine.yaml: model.kind: is set twice"),
        ("model: {knid: b2c16}", "mine.yaml: model.knid: unknown key. Did you mean model.kind"),
        ("Trainer: {max_steps: 3}", "mine.yaml: Trainer: unknown key. Did you mean trainer"),
        ("trainer: {max_step: 3}", "Did you mean trainer.max_steps"),
        ("trainer: {max_steps: 1.5}", "mine.yaml: trainer.max_steps: got '1.5'; give a whole number"),
        ("trainer: {callbacks: [EarlyStoping]}", "mine.yaml: trainer.callbacks: cannot import EarlyStoping"),
        ("lookahead: {alpha: .nan}", "mine.yaml: lookahead.alpha: got nan; give a finite number"),
        ("ema: {}", "ema.decay: has no default"),
        ("seed_everything: -1", "mine.yaml: seed_everything"),
        ("model:\n\tkind: b2c16", "mine.yaml, line 2: not valid YAML"),
        ("name: !!python/object/apply:os.getcwd []", "mine.yaml, line 1: the tag"),
        ("name: &a [*a]", "refers to itself"),
        (LAUGHS, "more than 100,000 values"),
        ("# nothing", "mine.yaml: is empty"),
        ("- a list", "mine.yaml: not a config"),
        ("#" * (MAX_CONFIG_BYTES + 1), "mine.yaml: larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_names_the_file_and_the_key(text, message):
    with pytest.raises(InputError, match=message):
        on_top_of_go(text).build_callbacks()


def test_print_config_is_a_config(command):
    printed = command("fit", "--config=go.yaml", "--lookahead.k=4", "--print_config").out
    assert yaml.safe_load(printed)["lookahead"]["k"] == 4 and not Path("runs").exists()


def test_no_break_spaces_from_a_web_page():
    assert on_top_of_go("lookahead:\n\xa0\xa0k:\xa09\n").sections["lookahead"].values["k"] == 9


def test_a_json_config_may_be_indented_with_tabs():
    Path("mine.JSON").write_text(json.dumps({"model": {"kind": "b4c32"}}, indent="\t"), encoding="utf-16")
    assert Settings(ConfigSources.of(["go.yaml", "mine.JSON"]).options).sections["model"].values["kind"] == "b4c32"
