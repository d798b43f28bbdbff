"""The live pages, in Chromium."""

from dataclasses import replace

from cubek.core.hardware import Origin
from cubek.service.access import Role
from tests.lookup.made_up import GPU
from tests.report.browser import PHONE, browser, visit  # noqa: F401
from tests.service.running import service, shape

MARKUP = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"


def test_the_pages_show_the_fleet_and_keep_its_text_as_text(browser, tmp_path):  # noqa: F811
    with service(tmp_path / "tuning.db", {Role.WRITE: "secret"}) as client:
        client.submit(shape(8), labels=[[f"label {MARKUP}"]])
        client.submit(shape(16))
        card = replace(GPU, name=f"card {MARKUP}", origin=Origin.PROBED)
        applicant = {"hardware": card, "name": f"host {MARKUP}"}
        client.finish(client.take(**applicant))
        for _ in range(3):
            client.on_lease(client.take(**applicant), "end", error=f"fault {MARKUP}")
        client.report({shape(4096): 1234})
        client.state.table.update()
        password = {"username": "", "password": "secret"}
        with visit(browser, client.url, http_credentials=password) as seen:
            assert f"card {MARKUP}" in seen.page.inner_text("body")
            assert seen.page.locator("figure svg").first.is_visible()
            seen.page.get_by_role("link", name="Fleet").click()
            seen.page.wait_for_url("**/fleet")
            text = seen.page.inner_text("body")
            for words in ("label", "host", "fault"):
                assert f"{words} {MARKUP}" in text
            assert all(words in text for words in ("done", "failed", "4096x512x1024", "served"))
            assert seen.overflow_px(PHONE) <= 0
            assert seen.complaints == []
            assert all(url.startswith((client.url, "data:")) for url in seen.requests)
