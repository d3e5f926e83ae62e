import math
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from tests.runs.helpers import diff, snap, step

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")  # else the one that playwright has installed
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a comparison's page, which must load nothing else and raise no complaint."""
    page, events = browser.new_page(), []
    path = tmp_path / "page.html"
    page.on("request", lambda request: events.append(request.url))
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))

    def open_page(result):
        path.write_text(result.html(), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_page
    page.close()
    assert events == [path.as_uri()]


def box(figure, selector):
    return figure.locator(selector).evaluate(
        "path => { const {x, y, width, height} = path.getBBox(); return {x, y, width, height} }"
    )


def test_the_curves_are_overlaid_and_the_divergence_is_marked(show, tmp_path):
    a = [step(i, lr=0.1, loss=i / 100) for i in range(101)]
    b = [step(i, lr=0.1, loss=min(i, 74) / 100) for i in range(101)]
    page = show(diff(tmp_path, a, b))
    assert page.inner_text("h1").startswith("First divergence at step 75: loss: A 0.75, B 0.74")
    loss, lr = page.locator("figure").all()
    curve_a, curve_b, mark = (box(loss, f"path.{name}") for name in ("a", "b", "mark"))
    assert (curve_a["x"], curve_a["width"]) == (curve_b["x"], curve_b["width"])
    assert curve_b["height"] / curve_a["height"] == pytest.approx(0.74, abs=0.01)
    assert (mark["x"] - curve_a["x"]) / curve_a["width"] == pytest.approx(0.75, abs=0.01)
    assert lr.locator("path.mark").count() == 0

    page.check("#differing")
    assert (loss.is_visible(), lr.is_visible()) == (True, False)
    page.uncheck("#differing")
    page.fill("#search", "LR")
    assert (loss.is_visible(), lr.is_visible()) == (False, True)


def test_keys_labels_and_configuration_stay_text(show, tmp_path):
    evil = "\"'></code></script><img src=x onerror=alert(1)>`$a`{0}"
    a, b = ([step(0, **{evil: x}), snap(evil, config={evil: evil * x})] for x in (1, 2))
    page = show(diff(tmp_path / "<img src=y>", a, b))
    assert page.locator("img").count() == 0 and page.locator("script").count() == 1
    assert page.inner_text("figcaption code") == page.get_attribute("figure", "data-key") == evil


def test_values_that_are_hard_to_draw_give_valid_paths(show, tmp_path):
    def events(scale):
        values = [math.nan, 1.7e308, -1.7e308, math.inf, 5e-324]
        return [
            *(step(i * 2**60, wild=x * scale, nan=math.nan) for i, x in enumerate(values)),
            (0, {"array": np.float32([3, -3]) * scale, "empty": np.zeros(0), "text": "no curve"}),
        ]

    page = show(diff(tmp_path, events(1), events(-1)))
    assert sorted(page.locator("figcaption code").all_inner_texts()) == ["array", "nan", "wild"]


def test_a_long_run_stays_light_and_keeps_a_spike_of_one_step(show, tmp_path):
    a = [step(i, loss=1.0) for i in range(10_000)]
    result = diff(tmp_path, a, [*a[:2345], step(2345, loss=2.0), *a[2346:]])
    assert len(result.html()) < 30_000
    figure = show(result).locator("figure")
    assert box(figure, "path.a")["height"] == 0 and box(figure, "path.b")["height"] > 100


def test_among_many_keys_those_that_differ_come_first_and_the_page_stays_small(show, tmp_path):
    values = {f"layer{i}/norm": 1.0 for i in range(1500)}
    changed = values | {f"layer{i}/norm": 2.0 for i in range(300, 1500)}
    a = [step(i, **values) for i in range(3)]
    b = [a[0], step(1, **values | {"layer77/norm": 2.0}), step(2, **changed)]
    page = show(diff(tmp_path, a, b))
    assert page.locator("figure").count() == page.locator("figure.differs").count() == 1000
    assert page.locator("figcaption code").first.inner_text() == "layer77/norm"
    assert "Only 1,000 of 1,500 keys are drawn" in page.inner_text("header")
    assert page.locator("li[data-key]").count() == 1000
    assert "the first 1,000 of 1,201" in page.inner_text("summary")
    page.set_viewport_size({"width": 400, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
