"""The card's HTML with no sanitiser in the way, as in a trusted notebook or an exported one."""

import pytest

from jupyter_dtrain.card import render_html
from tests.browser import chromium
from tests.card.samples import RUNNING, saying

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 500, "height": 800}) as page:
        yield page


def structure(page):
    return page.eval_on_selector_all(
        "body *", "all => all.map(one => [one.tagName, one.getAttributeNames()])"
    )


@pytest.mark.parametrize(
    "text",
    [
        "<script>window.ran = true</script>",
        '<img src="data:," onerror="window.ran = true">',
        '" onerror="window.ran = true" x=\'',
        "</pre></div></details><svg onload='window.ran = true'><!--",
        "&lt;b&gt; <style>* { display: none }</style>",
    ],
)
def test_what_users_wrote_stays_text(page, text):
    page.set_content(render_html(saying("harmless")))
    harmless, places = structure(page), page.text_content("body").count("harmless")
    page.set_content(render_html(saying(text)))
    assert page.evaluate("window.ran") is None
    assert structure(page) == harmless
    assert page.text_content("body").count(text) == places


def test_the_charts_load_and_the_log_starts_at_its_end(page):
    page.set_content(render_html(RUNNING))
    assert page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth > 0)") == [True, True]
    pane = page.locator("[style*=column-reverse]")
    window, log = pane.bounding_box(), pane.locator("pre").bounding_box()
    assert log["height"] > window["height"]
    assert log["y"] + log["height"] == pytest.approx(window["y"] + window["height"], abs=1)


def test_long_words_do_not_spill_out_of_a_narrow_card(page):
    page.set_content(render_html(saying("w" * 300)))
    assert page.eval_on_selector(".dtrain-card", "card => card.scrollWidth - card.clientWidth") == 0
