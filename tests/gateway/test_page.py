"""The live page, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.mesh import Mesh, fresh_prompt, frozen, http

pytestmark = pytest.mark.slow
MARKUP = "<img src=x><b>tiny</b>"
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def mesh_with_keys(tiny):
    flags = ["--api-key", "secret", "--served-model-name", MARKUP, "--prefill-tp", 2, "--kv-blocks", 512]
    with Mesh(tiny(), *flags, "--remote-prefill", "always", client={"api_key": "secret"}) as mesh:
        yield mesh


@pytest.fixture
def page(mesh_with_keys):
    """Also checks that the page contacts no other host and raises no error."""
    urls, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE).new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://{mesh_with_keys.http}/")
        yield page
    assert ({url.split("/")[2] for url in urls}, errors) == ({mesh_with_keys.http}, [])


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Unlock").click()


def test_the_page_shows_the_mesh_only_after_the_key_is_entered(mesh_with_keys, page):
    expect(page.locator("#state")).to_have_text("locked")
    assert "tiny" not in page.content()
    assert http(f"http://{mesh_with_keys.http}/metrics/targets")[0] == 401
    unlock(page, "wrong")
    expect(page.locator("#state")).to_have_text("that key is wrong")
    unlock(page, "secret")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#prefill")).to_contain_text(mesh_with_keys.group("prefill")["id"])
    expect(page.locator("#prefill .rank")).to_have_count(2)

    mesh_with_keys.client.generate(fresh_prompt(4000), max_tokens=4)
    expect(page.locator("#decode")).to_contain_text(re.compile(r"(0\.[1-9]|[1-9]\.\d) MB/s in"))
    for prompt in [fresh_prompt(100)] * 2:
        mesh_with_keys.client.generate(prompt, max_tokens=2)
    expect(page.locator("#prefill .hits")).to_have_text("Cache hits: 96 tokens (0.1 MB) from its pool")
    expect(page.locator("#routers tr")).to_have_count(5)
    expect(page.locator("#routers")).to_contain_text(re.compile(r"prefill[1-9]"))
    with frozen(mesh_with_keys.routers()[0]["pid"]):
        expect(page.locator("main")).to_have_class("stale")
    expect(page.locator("#state")).to_have_text("ready")
    mesh_with_keys.wait_until_whole(2)


def test_a_prompt_is_answered_stopped_or_refused(mesh_with_keys, page):
    unlock(page, "secret")
    outcome, send = page.locator("#outcome"), page.locator("#send")
    page.get_by_label("at most").fill("20")
    for chat in (True, False):
        page.get_by_label("as a chat").set_checked(chat)
        send.click()
        expect(outcome).to_contain_text(re.compile(r"\d+ \+ \d+ tokens · queue .* · decode \d"))
    assert page.locator("#answer *").count() == 0

    with frozen(mesh_with_keys.group("prefill")["pids"][0]):
        send.click()
        send.click()
        expect(outcome).to_have_text("Stopped.")
    page.get_by_label("Prompt").fill("x" * 9000)
    send.click()
    expect(outcome).to_contain_text("8192")
    mesh_with_keys.assert_clean()
