import string
import time
from pathlib import Path

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.support.wait import WebDriverWait

from lightning_tasks.datamodules.handwriting.files import read_bank
from lightning_tasks.datamodules.handwriting.tokens import stroke_spans
from lightning_tasks.handwriting.recording import made_up_words

HOSTILE = "</script><b>é&\"'"


def wait_for(browser, status):
    WebDriverWait(browser, 20).until(lambda _: status in browser.find_element("id", "status").text)


def draw(browser, kind, *offsets):
    """From the middle of the canvas, in the window's pixels."""
    paper, actions = browser.find_element("id", "paper"), ActionBuilder(browser, PointerInput(kind, kind), duration=0)
    actions.pointer_action.move_to(paper, *offsets[0]).pointer_down()
    for offset in offsets[1:]:
        actions.pointer_action.move_to(paper, *offset)
    actions.pointer_action.pointer_up()
    actions.perform()


def test_the_first_words_hold_all_characters():
    assert set("".join(made_up_words(150))) == set(string.ascii_letters + string.digits + ".,!?()\"'-:;")


def test_the_command_opens_one_file_that_needs_no_other(command, monkeypatch):
    monkeypatch.setattr("webbrowser.open", lambda address: Path("opened").write_text(address))
    assert "3,500 words" in command("handwriting", "record").out
    assert Path("opened").read_text() == Path("record.html").resolve().as_uri()
    assert not any(link in Path("record.html").read_text() for link in ("src=", "href=", "http", "@import"))
    Path("empty.txt").write_text(" ")
    assert "empty.txt: is empty" in command("handwriting", "record", "--words=empty.txt", expect=2).err
    assert "--out" in command("handwriting", "record", "--out=handwriting.json", expect=2).err


@pytest.mark.slow
@pytest.mark.browser
def test_mouse_pen_and_touch_make_a_bank_that_outlasts_a_new_list_of_words(command, browser):
    Path("words.txt").write_text(f"ab skipped {HOSTILE}\nba", encoding="utf-16")
    command("handwriting", "record", "--words=words.txt", "--no-open")
    browser.get(Path("record.html").resolve().as_uri())
    wait_for(browser, "Word 1 of 4. Recorded: 0.")

    def press(*buttons):
        for button in buttons:
            browser.find_element("id", button).click()

    draw(browser, "mouse", (0, 0), (40, -30), (80, 0))
    draw(browser, "mouse", (9, 9), (20, 20))
    press("undo")
    draw(browser, "mouse", (40, -45))
    press("next")
    draw(browser, "mouse", (0, 0))
    press("clear")
    webdriver.ActionChains(browser).send_keys(webdriver.Keys.ENTER).perform()
    assert browser.find_element("id", "text").get_property("value") == HOSTILE
    draw(browser, "pen", (0, 0), (30, 30), (60, 0))
    wait_for(browser, "Recorded: 2.")
    Path("words.txt").write_text(f"skipped {HOSTILE}\nba", encoding="utf-8")
    command("handwriting", "record", "--words=words.txt", "--no-open")
    browser.refresh()
    wait_for(browser, "Word 4 of 4. Recorded: 2.")
    draw(browser, "touch", (-60, 0), (-30, 20), (0, -20))
    wait_for(browser, "Recorded: 3.")
    press("save")
    deadline = time.monotonic() + 20
    while not Path("handwriting.json").exists() and time.monotonic() < deadline:
        time.sleep(0.05)

    bank, height = read_bank(Path("handwriting.json")), browser.find_element("id", "paper").size["height"]
    assert bank.texts == ["ab", HOSTILE, "ba"]
    assert [len(stroke_spans(word)[0]) for word in bank.words] == [2, 1, 1]
    expected = [[0, 0, 1], [40, -30, 1], [80, 0, 1], [80, 0, 0], [40, -45, 1], [40, -45, 0]]
    np.testing.assert_allclose(bank.words[0], np.array(expected) / [height, height, 1] - [0, 0.15, 0], atol=0.015)
    options = ["--data.path=handwriting.json", "--trainer.fast_dev_run=true"]
    assert "2 words from handwriting.json" in command("fit", "--config=handwriting-laptop.yaml", *options).out
