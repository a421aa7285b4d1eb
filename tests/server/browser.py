"""What the tests that drive Chromium share."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.conftest import TOKEN
from tests.support.needs import program

MARKUP = '<img src=x onerror="window.hit=1"><script>window.hit=1</script> [a](javascript:hit=1)'
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """A test fails if its page throws, breaks the content policy, or loads anything from elsewhere."""
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        page, problems = browser.new_page(), []
        page.on("pageerror", problems.append)
        page.on("console", lambda line: line.text.startswith("Failed to load") or problems.append(line.text))
        page.on("request", lambda one: is_own(one.url) or problems.append(one.url))
        yield page
    assert problems == []


def is_own(url):
    return url.startswith(("http://127.0.0.1:", "data:")) and TOKEN not in url


def type_in(page, text, key="Enter"):
    page.keyboard.insert_text(text)
    page.keyboard.press(key)


def sign_in(page, url, session=""):
    page.goto(f"{url}/#{session.rpartition('/')[2]}")
    expect(page.get_by_label("Token")).to_be_focused()
    type_in(page, TOKEN)
    expect(page.get_by_role("navigation")).to_be_visible()


def status(page):
    return page.locator(".title .badge")
