"""The HTML page, in a real browser."""

import re
from pathlib import Path

import pytest
from PIL import Image

from tests.report.support import model, write_run

pytestmark = pytest.mark.slow
HOSTILE = "<img src=x onerror=alert(1)>&\"'"


@pytest.fixture
def page(command):
    write_run("runs/a", names=[f"</script>{HOSTILE}"])
    write_run(f"runs/b{HOSTILE}", (4.0, None, 0.5, 0.25), best_step=40, model=model(lr=HOSTILE))
    Path("runs/a/figures").mkdir()
    Image.new("RGB", (30, 20), "red").save("runs/a/figures/mine.png")
    command("report", "runs/a", f"runs/b{HOSTILE}", "--x=samples", "--out=moved/report.html")
    Path("runs").rename("gone")
    return Path("moved/report.html").absolute()


def test_it_refers_to_no_other_file(page):
    assert {address[:5] for address in re.findall(r'(?:src|href)="([^"]*)', page.read_text())} == {"data:"}


@pytest.mark.browser
def test_it_shows_the_runs_and_its_controls_work(page, browser):
    from selenium.webdriver import ActionChains
    from selenium.webdriver.support.select import Select

    def find(selector):
        return browser.find_elements("css selector", selector)

    def texts(selector):
        return [element.get_property("textContent") for element in find(selector)]

    browser.get(page.as_uri())
    assert texts("#overview td:first-child") == ["a", f"b{HOSTILE}"] and texts("#overview strong") == ["0.25"]
    assert texts("#differences td:last-child") == ["0.1", HOSTILE]
    assert [text[:-1] for text in texts("#panels h3")] == ["loss", f"</script>{HOSTILE}", "top1"]
    assert [image.get_property("naturalWidth") for image in find("img")] == [30]

    first = "#panels section:first-child"
    assert [path.get_attribute("d").count("M") for path in find(f"{first} .curve path")] == [1, 1, 2, 2]
    assert texts(f"{first} .x") == ["1,000", "1,500", "2,000", "2,500"]
    Select(find("#axis")[0]).select_by_visible_text("seconds")
    assert texts(f"{first} .axis") == ["seconds"] and texts(f"{first} .x") == ["2", "3", "4", "5", "6"]
    find("#runs input")[1].click()
    find("#splits input")[0].click()
    assert len(find(f"{first} .curve")) == 1
    ActionChains(browser).move_to_element(find(f"{first} svg")[0]).perform()
    assert texts("#readout div") == [" a  val/loss 1 at 3"]
    find(f"{first} button")[0].click()
    assert len(find("#panels section")) == 2
    Select(find("#more")[0]).select_by_value("loss")
    assert texts("#panels h3")[0].startswith("loss") and len(find("#panels section")) == 3
    assert browser.get_log("browser") == []
