"""The manual's examples and commands run, and its links are valid."""

import io
import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from torch import nn

import lightning_tasks as lt
from benchmarks.short_runs.inputs import SAMPLE_FILES, write_bank, write_games, write_pictures
from benchmarks.short_runs.results import weights_differ
from lightning_tasks.cli.main import main
from lightning_tasks.cli.training import _flags
from lightning_tasks.go.commands.train import FLAGS
from lightning_tasks.settings.options import ConfigSources
from lightning_tasks.settings.settings import Settings
from tests.callbacks import user_module
from tests.lorenz.support import WEIGHTS, daily_waves
from tests.manual import PAGES, blocks_of, commands_in, file_name_of, save_files_of, shorten_presets
from tests.processes import Job
from tests.support import DATA, ROOT

_TABLE = (
    (ROOT / "docs/development.md").read_text(encoding="utf-8").partition("| A command with")[2].partition("\n\n")[0]
)
NOT_RUN = re.compile("|".join(map(re.escape, re.findall(r"`(.+?)`", _TABLE))))
_FEW_GAMES = ["--board-size=5", "--games=1", "--visits=2", "--threads=1"]
SHORTER = {
    "lorenz forecast": ["--climate_steps=100"],
    "go match": _FEW_GAMES,
    "go loop": [*_FEW_GAMES, "--games=6", "--generations=1", "--min-rows=128", "--samples-per-generation=128"],
    "go train": ["-batch-size=4", "-samples-per-epoch=4", "-max-epochs-this-instance=1", "-pos-len=9"],
}
# What a page takes for granted from an earlier one.
TRAINED_BEFORE = {"katago": "go.yaml", "export": "vision.yaml", "selfplay": "go.yaml"}
WITH_THE_ENGINE = ("go", "go-games", "selfplay")


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix()


def blocks(language):
    for page in PAGES:
        for index, code in enumerate(blocks_of(page, language)):
            if not file_name_of(code):
                yield pytest.param(code, id=f"{name_of(page)}-{index}")


def script_of(page):
    return "\n".join(blocks_of(page, "sh") + [block.replace("$ ", "") for block in blocks_of(page, "console")])


def users_module():
    module = user_module.UserModule()
    module.layers[1] = nn.BatchNorm1d(8)
    return module


def write_users_files():
    for folder in ("selfplay", "my_selfplay", "base/selfplay"):
        Path(folder).mkdir(parents=True)
        shutil.copy(SAMPLE_FILES[0], folder)
    shutil.copy(SAMPLE_FILES[1], "rows.npz")
    shutil.copy(DATA / "go/export/trained-b2c16-swa/model.ckpt", "model.ckpt")
    for name in ("net", "new", "old"):
        shutil.copy(DATA / "go/export/trained-b2c16-swa/model.bin.gz", f"{name}.bin.gz")
    Path("games").mkdir(), shutil.move(write_games(), "games")
    write_pictures("images"), write_pictures("new_images", per_class=1)
    shutil.copy(WEIGHTS, "model.pth")
    write_bank("handwriting.json")
    Path("config.yaml").write_text(
        "{model: tests.own_project.support.Net, data: tests.own_project.support.Data, trainer: {max_epochs: 1}}"
    )
    Path("report.txt").write_text("fox=red " + "hill " * 40), Path("book.txt").write_text("The hill. " * 300)
    daily_waves(120).to_netcdf("model.nc")
    Path("stations.csv").write_text("time,lat,lon,variable,value,error\n2020-03-01T06:20,41,62,t,280.5,0.5")
    Path("observations.csv").write_text(
        "time,site,value,error" + "".join(f"\n{n},{n % 4},{n % 7},1" for n in range(60))
    )
    Path("letter.txt").write_text("an ace can\nnone a on ocean one")


@pytest.mark.slow
@pytest.mark.parametrize("code", list(blocks("python")))
def test_python_example(code):
    names = {"module": users_module(), "dataset": range(9)}
    names |= {"train_loader": user_module.loader(), "val_loader": user_module.val_loader()}
    if "photo.jpg" in code:
        shorten_presets()
        shutil.copy(write_pictures("images") / "red/0.png", "photo.jpg")
        lt.export(lt.fit("vision-probe.yaml", {"data.path": "images"}, name="photos").path, "photo-model")
    exec(code, names)
    if "photo.jpg" in code:
        assert len(names.get("scores") or names["of_each_class"]) == 3
    elif "fit(module" in code:
        assert weights_differ(users_module().state_dict(), names["module"].cpu().state_dict())
    elif "lt.tune" in code:
        assert len(names["study"].trials) == 3 and not names["task"].training
    elif "lt.report" in code:
        assert names["winner"] in ("0.03", "0.1") and Path("sweep.html").exists()
    elif "pipeline(" in code:
        assert names["eviction"].cache.seen == [105]
    elif "lt.fit" in code:
        assert names["run"].latest["step"] in (2, 20)
        assert names["eviction"].cache.nbytes if "evicting" in code else not names["task"].training


@pytest.mark.slow
def test_the_smoke_tests_pass(tmp_path):
    save_files_of(ROOT / "docs/guides/ci.md")
    tests = runpy.run_path("test_smoke.py")
    tests["test_one_batch"]()
    tests["test_it_learns"](tmp_path / "run")
    assert (tmp_path / "run/metrics.jsonl").exists()


def run_shortened(arguments, command):
    if "--trainer.strategy" in arguments:
        Job(main, [*arguments, "--fresh"], ranks=2).finish()
    elif arguments[:2] == ["go", "play"]:
        os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())
        Job(play_a_move, arguments).finish()
    else:
        shorter = ["--cycles=3"] if "--cycles" in arguments else SHORTER.get(" ".join(arguments[:2]), [])
        command(*arguments, *(["--trials=2"] if arguments[0] == "tune" else shorter))


def run_module(name, *arguments):
    os.chdir(ROOT)
    sys.argv = [name, *arguments]
    runpy.run_module(name, run_name="__main__")


def play_a_move(arguments):
    Path("moves").write_text("boardsize 5\ngenmove b\n")
    os.dup2(os.open("moves", os.O_RDONLY), 0)
    return main([*arguments, "--visits=2"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name_of(page), marks=[pytest.mark.engine] if page.stem in WITH_THE_ENGINE else [])
        for page in PAGES
        if re.search(r"lightning[-_]tasks \w|python -m", script_of(page))
    ],
)
def test_a_pages_commands_run_in_their_order(page, command, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda address: True)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("sys.stdin", io.StringIO("fox?\n"))
    commands = commands_in(script_of(page).replace("s3://bucket", Path.cwd().as_uri()))
    assert len(commands) >= max(len(re.findall(r"lightning[-_]tasks \w", script_of(page))), 1)
    shorten_presets(), write_users_files(), save_files_of(page)
    if page.stem in TRAINED_BEFORE:
        command("fit", "--config", TRAINED_BEFORE[page.stem])
    if page.stem == "selfplay":
        shutil.rmtree("base")  # its loop starts from nothing
    if page.stem == "katago":
        Path("net.bin.gz").unlink(), Path("model.ckpt").unlink()  # which its own commands write
        command("go", "shuffle", "selfplay", "--out-dir=base/shuffleddata/first", "--min-rows=10")
    for arguments in commands:
        if arguments[0].startswith("!"):
            if not NOT_RUN.search(" ".join(arguments)[1:]):
                assert arguments[0] == "!python"
                Job(run_module, *arguments[2:]).finish()
        elif not NOT_RUN.search(" ".join(arguments)):
            run_shortened(arguments, command)
        elif arguments[0] in ("fit", "validate", "test"):
            overrides = []
            configs = _flags(arguments[0]).read(arguments[1:], overrides).config
            assert Settings(ConfigSources.of(configs or ["memory.yaml"], overrides).options).build("data")
        else:
            flags = [word.lstrip("-") for word in arguments if word.startswith("-")]
            text = command(*arguments[:2], "--help").out
            assert text.startswith(f"usage: lightning-tasks {arguments[0]}")
            assert [flag for flag in flags if f"--{flag} " not in text] == []


@pytest.mark.slow
@pytest.mark.parametrize("code", list(blocks("yaml")))
def test_config_example(code, command):
    Path("more.yaml").write_text(code)
    preset = next(iter(re.findall(r"# on top of (\S+)", code)), "go.yaml")
    options = [f"--config={preset}", "--config=more.yaml", "--trainer.fast_dev_run=true"]
    options += ["--data.batch_size=4", "--data.val_batch_size=4"]
    assert "fast_dev_run passed" in command("fit", *options).out


def test_every_flag_of_go_train_is_in_the_manual_with_its_key():
    lines = (ROOT / "docs/migration/katago.md").read_text(encoding="utf-8").splitlines()
    for name, flag in FLAGS.items():
        (row, *_) = [line for line in lines if f"`-{name}`" in line and (flag.key is None or line.startswith("|"))]
        has_its_own_name = flag.key == f"model.{name.replace('-', '_')}" and "The same names under `model.`" in row
        assert flag.key is None or f"`{flag.key}`" in row or has_its_own_name, name


def test_every_callback_has_a_section():
    text = (ROOT / "docs/guides/callbacks.md").read_text(encoding="utf-8")
    assert all(f"\n## {cls.__name__}\n" in text for cls in user_module.SETTINGS)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for file, anchor in links_of(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors_of(file), (file, anchor)


def links_of(page):
    targets = re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8"))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in targets]


def anchors_of(page):
    """As GitHub makes them."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", prose, re.M)]


def test_the_presets_and_the_notebooks_name_real_pages():
    texts = [
        path.read_text(encoding="utf-8") for path in (*ROOT.glob("configs/*.yaml"), *ROOT.glob("notebooks/*.ipynb"))
    ]
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_index_leads_to_every_page():
    index = ROOT / "docs/README.md"
    assert {file for file, _ in links_of(index)} == {*PAGES[1:], ROOT / "CHANGELOG.md"} - {index}
    assert (index, "") in links_of(PAGES[0])


def test_the_architecture_names_real_files():
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"))
    files = [
        path.as_posix()
        for folder in ("lightning_tasks", "callbacks", "datamodules", "tests")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert (
        named and [name for name in named if not any(file.endswith(name.replace("NAME", "go")) for file in files)] == []
    )
