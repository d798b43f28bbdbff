"""The pages as a browser shows them."""

import re

import pytest

from cubek.report.page import Listing, render_listings, render_report
from tests.report.browser import DESKTOP, PHONE, browser, visit  # noqa: F401
from tests.report.invented import HOSTILE, Trials, card_table, hostile_report_inputs, timed

_POLICY = re.compile('<meta http-equiv="Content-Security-Policy".*>')
# For each chart: its width, and how many of its labels and points lie outside it.
_MEASURE = """charts => charts.map(chart => {
    const frame = chart.getBoundingClientRect();
    const strays = [...chart.querySelectorAll("text, use")].filter(each => {
        const box = each.getBoundingClientRect();
        return !box.width || box.left < frame.left - 1 || box.right > frame.right + 1
            || box.top < frame.top - 1 || box.bottom > frame.bottom + 1;
    });
    return [frame.width, strays.map(each => each.outerHTML)];
})"""


@pytest.fixture
def opened(browser, tmp_path):  # noqa: F811
    def open_file(html):
        """Without its policy, which would hide a request or a script that should not be there."""
        bare, policies = _POLICY.subn("", html)
        assert policies == 1
        (file := tmp_path / "page.html").write_text(bare, encoding="utf-8")
        return visit(browser, file.as_uri())

    return open_file


def test_a_report_draws_its_charts_with_no_request_at_any_width(browser, tmp_path):  # noqa: F811
    html = render_report(card_table(rows=5), Trials(*[timed(0.7), timed(1.2)] * 4))
    (file := tmp_path / "report.html").write_text(html, encoding="utf-8")
    with visit(browser, file.as_uri()) as seen:
        for width in (DESKTOP, 740, PHONE):
            assert seen.overflow_px(width) == 0
            charts = seen.page.locator("svg").evaluate_all(_MEASURE)
            assert len(charts) == 1 + 2 + 3 + 6  # the histogram, rooflines, maps and searches
            assert all(wide > 250 and strays == [] for wide, strays in charts), charts
        listed = seen.page.locator(".speedups tbody tr:not(.gap):visible")
        assert listed.count() == 20
        seen.page.get_by_text("show 24 more").click()
        assert listed.count() == 44
        assert (seen.requests, seen.complaints) == ([file.as_uri()], [])


def test_users_text_stays_text_in_a_report(opened):
    with opened(render_report(*hostile_report_inputs())) as seen:
        places = ("#devices a", "article h2", ".speedups td", "figcaption", ".key li", "svg title")
        for place in (*places, ".reasons pre"):
            assert any(HOSTILE in each for each in seen.page.locator(place).all_text_contents())
        assert seen.page.locator("script, img").count() == 0
        assert seen.overflow_px(PHONE) == 0
        assert (len(seen.requests), seen.complaints) == (1, [])


def test_users_text_stays_text_in_a_listing(opened):
    full = Listing(HOSTILE, [HOSTILE, f">{HOSTILE}"], [[HOSTILE, HOSTILE]])
    empty = Listing("Workers", [], [], empty=HOSTILE)
    with opened(render_listings(HOSTILE * 2, [full, empty], links=[(HOSTILE, HOSTILE)])) as seen:
        assert seen.page.locator("body").text_content().count(HOSTILE) == 9
        assert seen.page.locator("nav a").get_attribute("href") == HOSTILE
        assert seen.page.locator("script, img").count() == 0
        assert seen.overflow_px(PHONE) == 0
        assert (len(seen.requests), seen.complaints) == (1, [])
