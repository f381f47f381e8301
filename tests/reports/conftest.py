import pytest

from persistor.reports.html import html_report
from tests.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Fails the test if the page complains, or asks for any other file."""
    pages, complaints = [], []

    def open_page(report, **options):
        path = tmp_path / "report.html"
        path.write_bytes(report if isinstance(report, bytes) else html_report(report))
        pages.append(page := browser.new_page(**options))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []
