"""The HTML page, in a real browser."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import lightning_tasks as lt
from lightning_tasks.reports import pages
from tests.report.support import model, write_lines, write_run

pytestmark = [pytest.mark.slow, pytest.mark.browser, pytest.mark.xdist_group("report page")]
HOSTILE = 'a<b>&"c é</script>'
FIRST = "#panels section:first-child"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, runs, width=1280, **options):
        """Below 600 pixels it is a phone's."""
        lt.report(runs, "report.html", **options)
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": width < 600}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        self.browser.execute_cdp_cmd("Emulation.setTouchEmulationEnabled", {"enabled": width < 600})
        self.browser.get(Path("report.html").absolute().as_uri())

    def find(self, selector):
        return self.browser.find_elements("css selector", selector)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((it) => {expression})"
        return self.browser.execute_script(script, selector)

    def texts(self, selector):
        return self.each(selector, "it.textContent")

    def boxes(self, selector):
        return self.each(selector, "it.getBoundingClientRect().toJSON()")

    def curves(self, selector=f"{FIRST} .chart"):
        """What Plotly has drawn, by run and name."""
        traces = self.each(selector, "it.data.filter((own) => own.meta)")[0]
        return {tuple(trace["meta"]): (trace["x"], trace["y"]) for trace in traces}

    def choose(self, name, option):
        from selenium.webdriver.support.select import Select

        Select(self.find(f"#{name}")[0]).select_by_visible_text(option)

    def tap(self, selector):
        """Returns the lines of what pops up."""
        from selenium.webdriver.support.wait import WebDriverWait

        self.each(selector, "it.scrollIntoView({block: 'center'})")
        box = self.boxes(selector)[0]
        finger = {"x": box["x"] + box["width"] / 2 + 6, "y": box["y"] + box["height"] / 2 + 6}
        self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchStart", "touchPoints": [finger]})
        self.browser.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        return WebDriverWait(self.browser, 10, 0.05).until(lambda _: self.texts(".hovertext tspan.line"))


@pytest.fixture
def page(shared_browser):
    yield Page(shared_browser)
    assert shared_browser.get_log("browser") == []


def two_runs():
    return [write_run("a" * 70), write_run("b", (4.0, None, 0.5, 0.25), best_step=40, model=model(lr=0.3))]


def test_on_a_phone_it_is_readable_and_a_tap_gives_the_values(page):
    page.open(two_runs(), 390)
    assert page.each("html", "it.scrollWidth") == [390]
    numbers = page.boxes(f"{FIRST} :is(.xtick, .ytick) text")
    assert len(numbers) > 5 and min(box["height"] for box in numbers) >= 13
    assert min(min(box["width"], box["height"]) for box in page.boxes("label, select, button")) >= 44
    assert page.tap(f"{FIRST} .scatterlayer .trace:nth-child(4) .point") == ["b", "val/loss 4", "step: 10"]
    assert all(0 <= box["left"] < box["right"] <= 390 for box in page.boxes(".hovertext"))


def test_a_sweeps_curves_are_labelled_by_what_differs(page):
    names = [f"vision-finetune-batch_size-64-image_size-{end}" for end in ("1-0a1b2c3d", "1-4e5f6a7b")]
    runs = [write_run(name, model=model(lr=lr, width=8)) for name, lr in zip(names, (0.001, 0.03), strict=True)]
    page.open(runs, 390)
    assert {label for label, _ in page.curves()} == {"lr=0.001", "lr=0.03"}


def test_with_several_workloads_each_loses_its_own_start_and_the_status_is_in_sight(page):
    metrics = [f"a_long_metric_{number}" for number in range(12)]
    lines = [{"val/loss": 1} | {f"val/{name}": 1 for name in metrics}] * 100
    page.open(
        [write_lines("long", lines), write_lines("short", [{"val/loss": 2}] * 4, model={"class_path": "b.Other"})],
        metrics=["loss", *metrics],
    )
    assert page.boxes("#overview th")[page.texts("#overview th").index("status")]["right"] < 1280
    page.each("#start", "(it.value = 0.5, it.dispatchEvent(new Event('change', {bubbles: true})))")
    assert {label: x[0] for (label, _), (x, _) in page.curves().items()} == {"long": 50, "short": 2}


def test_the_runs_names_stay_when_a_table_is_scrolled(page):
    page.open([write_run("a" * 70), write_run("b", model=model(lr="long " * 16))], 390)
    for table in ("#overview", "#differences"):
        before = page.boxes(f"{table} td")
        page.each(table, "it.parentElement.scrollLeft = 150")
        after = page.boxes(f"{table} td")
        assert after[0] == before[0] and before[0]["right"] < 200 and after[1]["left"] == before[1]["left"] - 150


def test_on_a_laptop_the_results_come_first_and_the_best_run_is_marked(page):
    page.open(two_runs())
    assert page.texts("#overview th")[:4] == ["run", "val/loss", "val/top1", "model"]
    assert page.boxes("#overview th")[2]["right"] < 1280
    assert page.texts("#overview .best td:first-child") == ["b"] and page.texts("#overview strong") == ["0.25"]
    assert page.each("#overview td div", "getComputedStyle(it, '::after').content") == ["none", '" ★"']


def test_the_controls_and_the_curves_agree_after_back_and_after_a_reload(page):
    page.open(two_runs())
    page.choose("axis", "seconds")
    page.choose("scale", "logarithmic")
    for control in ("#runs input", "#splits input", "#panels section:last-child button"):
        page.find(control)[0].click()
    page.browser.get("data:text/html,elsewhere")
    for come_back in (page.browser.back, page.browser.refresh):
        come_back()
        assert page.each("#axis, #scale", "it.value") == ["seconds", "logarithmic"]
        assert page.each("[type=checkbox]", "it.checked") == [False, True, False, True]
        assert page.curves() == {("b", "val/loss"): ([1.5, 3, 4.5, 6], [4, None, 0.5, 0.25])}
        assert page.each("#panels .chart", "it.layout.yaxis.type") == ["log"] and page.texts(".xtitle") == ["seconds"]


def test_a_short_logarithmic_axis_has_labels_and_steps_are_whole(page):
    curves = {"a": (2.3, 2.1, 2.05), "b": (7, 3, 0.9), "c": (60, 1), "d": (5,)}
    lines = [{f"val/{name}": own[at] for name, own in curves.items() if at < len(own)} for at in range(3)]
    page.open(write_lines("a", lines), metrics=list(curves))
    page.choose("scale", "logarithmic")
    for name, values in curves.items():
        labels = [float(text) for text in page.texts(f"[title={name}] .ytick text")]
        assert len(labels) >= 3 and labels == sorted(set(labels))
        steps = [int(text) for text in page.texts(f"[title={name}] .xtick text")]
        assert set(range(1, len(values) + 1)) <= set(steps) and len(set(steps)) == len(steps)


def test_val_and_val_live_are_told_apart_even_as_single_points(page):
    page.open(write_lines("a", [{"val/loss": 1, "val_live/loss": 1}]))
    shapes = page.each(".scatterlayer .point", "it.getAttribute('d')")
    assert len(set(shapes)) == 2 and page.texts(".legendtext") == ["val", "val_live"]
    assert page.each(".legendpoints path", "it.getAttribute('d')") == shapes


def test_a_metric_is_chosen_with_the_arrow_keys(page):
    from selenium.webdriver import Keys

    page.open(write_lines("a", [{"val/loss": 1, "train/a": 2, "train/b": 3, "train/c": 4}]))
    for keys, name, value in ((Keys.DOWN * 3, "c", 4), (Keys.UP, "b", 3)):
        page.find("#metric")[0].send_keys(keys)
        assert page.curves("#browsed") == {("a", f"train/{name}"): ([1], [value])}
    assert page.texts("#panels h3 span") == ["loss"]
    page.browser.switch_to.active_element.send_keys(Keys.TAB)
    page.browser.switch_to.active_element.send_keys(Keys.ENTER)
    assert page.texts("#panels h3 span") == ["loss", "b"]


def test_users_text_stays_text_and_no_other_file_is_needed(page):
    metric = "<i>%{y}</script>"
    run = write_run("a", names=[metric], model=model(lr=HOSTILE))
    (run / "val-classes.csv").write_text("class,pictures,f1\n<img src=x>,3,0.5\n")
    (run / "figures").mkdir()
    Image.new("RGB", (30, 20), "red").save(run / "figures/<u>.png")
    page.open({HOSTILE: run, "b": write_run("b")}, 390, metrics=[metric])
    assert page.texts("#overview td:first-child") == page.texts("#runs label") == [HOSTILE, "b"]
    assert page.texts("#differences td:last-child") == [HOSTILE, "0.1"] and page.texts("#panels h3 span") == [metric]
    assert page.texts("#classes-1 td") == ["<img src=x>", "0.500", "3"] and page.texts("figcaption") == [HOSTILE]
    assert page.tap(".scatterlayer .point")[:2] == [HOSTILE, f"val/{metric} 0.1"]
    assert page.each("[src], [href]", "[it.src.slice(0, 5), it.naturalWidth]") == [["data:", 30]]


def test_seeds_are_drawn_as_a_mean_with_its_range(page):
    seeds = [write_run(f"s{seed}", (loss, 1.0), seed_everything=seed) for seed, loss in enumerate((2.0, 3.0, 7.0))]
    page.open([*seeds, write_run("other", seed_everything=4, model=model(lr=1))], 390, metrics=["val/loss"])
    assert page.texts("#runs label") == ["s0 and 2 more seeds", "other"]
    assert page.curves()["s0 and 2 more seeds", "val/loss"] == ([10, 20], [4, 1])
    assert page.tap(".scatterlayer .point")[1:3] == ["val/loss 4", "from 2 to 7"] and page.find(".js-fill")


def test_it_shows_what_the_workloads_have_found(page):
    results = ((1, "a", 10), (2, "a", 11), (3, "b", 1))
    matches = [
        {"seconds": 60 * at, "opponent": name, "wins": wins, "losses": 11 - wins, "draws": 0}
        for at, name, wins in results
    ]
    _, memory, lorenz = map(write_run, ("base/train/loop", "memory", "lorenz"))
    Path("base/loop.json").write_text(json.dumps({"board_size": 9, "matches": matches}))
    tested = {"step": 1, "epoch": 0, "samples": 1, "seconds": 1, "command": "test", "test/at_8/dates/score": 1}
    for start, held, score in (("full/", 100, 1), ("at_8/", 9, 0.7), ("at_16/", 19, 0.9), ("at_8/h2o/", 9, 0.2)):
        own = {"cache_bytes": held, "policy_bytes": 1, "score": score}
        tested |= {f"test/{start}{key}": value for key, value in (own | {"score_error": 0.1}).items()}
    with (memory / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(tested))
    (lorenz / "analysis").mkdir()
    np.savez(lorenz / "analysis/analysis.npz", spread=np.full(200, 0.5), error=np.arange(200.0))
    page.open(["base", memory, lorenz])
    assert page.curves("#finding-0") == {
        ("loop", "against a"): ([1, 2], pytest.approx([400, 182.8], abs=0.1)),  # a sweep stands at its lower bound
        ("loop", "against b"): ([3], pytest.approx([-400])),
    }
    assert page.curves("#finding-2") == {
        ("memory", "the run's policy"): ([10, 20], [0.7, 0.9]),
        ("memory", "full"): ([100], [1]),
        ("memory", "h2o"): ([10], [0.2]),
    }
    spread = page.curves("#finding-1")
    assert spread["lorenz", "error"][1][:2] == [0.5, 2.5] and set(spread["lorenz", "spread"][1]) == {0.5}


def test_pictures_give_way_before_the_page_grows_too_large(page, monkeypatch):
    monkeypatch.setattr(pages, "MAX_PAGE_BYTES", len(pages.page(lt.report(write_run("x"))._runs, [], "step")) + 300_000)
    for number in range(4):
        (figures := write_run(f"runs/{number}") / "figures").mkdir()
        Image.fromarray(np.random.default_rng(number).integers(256, size=(300, 300), dtype="u1")).save(
            figures / "a.png"
        )
    page.open("runs")
    assert Path("report.html").stat().st_size < pages.MAX_PAGE_BYTES and page.texts("figcaption") == ["0", "1"]
    assert any("last 2 runs are left out" in text for text in page.texts(".note"))
