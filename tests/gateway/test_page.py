"""The live page, in Chromium."""

import os
import re
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.mesh import Mesh, Process, command_of, free_port, fresh_prompt, frozen, http

pytestmark = pytest.mark.slow
MARKUP = "<img src=x><b>tiny</b>"
OFFLINE = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
WATCH_LIVE_REGIONS = """() => {
  window.changes = 0;
  const options = { childList: true, characterData: true, subtree: true };
  for (const region of document.querySelectorAll("[role=status], [role=alert]"))
    new MutationObserver(() => changes++).observe(region, options);
}"""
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
    expect(page.get_by_label("API key")).to_be_focused()
    with page.expect_response("**/status"):  # it goes on checking
        pass
    unlock(page, "secret")
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("#prefill")).to_contain_text(mesh_with_keys.group("prefill")["id"])
    expect(page.locator("#prefill .rank")).to_contain_text(["tensor shard 1 of 2", "tensor shard 2 of 2"])

    mesh_with_keys.client.generate(fresh_prompt(4000), max_tokens=4)
    expect(page.locator("#decode")).to_contain_text(re.compile(r"(0\.[1-9]|[1-9]\.\d) MB/s in"))
    for prompt in [fresh_prompt(100)] * 2:
        mesh_with_keys.client.generate(prompt, max_tokens=2)
    expect(page.locator("#prefill .hits")).to_have_text("Cache hits: 96 tokens (0.1 MB) from its pool")
    expect(page.locator("#routers tr")).to_have_count(6)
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
        expect(outcome).to_contain_text(
            re.compile(r"tokens of prompt · \d+ tokens? of answer · queue.*decode")
        )
    assert page.locator("#answer *").count() == 0

    with frozen(mesh_with_keys.group("prefill")["pids"][0]):
        send.click()
        page.get_by_label("Prompt").fill("")
        send.click()
        expect(outcome).to_have_text("Stopped.")
    page.get_by_label("Prompt").fill("x" * 9000)
    send.click()
    expect(outcome).to_contain_text("8192")
    page.get_by_label("at most").fill("9" * 12)
    send.click()
    expect(outcome).to_have_text("max_tokens is not valid: Value out of range: 999999999999")
    page.route("**/v1/completions", lambda route: route.abort())
    send.click()
    expect(outcome).to_have_text("The gateway does not answer.")
    mesh_with_keys.assert_clean()


def test_on_a_phone_a_long_answer_stays_on_the_screen_and_is_marked_as_cut(page):
    def endless(route):
        route.continue_(post_data=route.request.post_data_json | {"logit_bias": {"97": 100}})

    page.set_viewport_size({"width": 320, "height": 568})
    page.route("**/v1/chat/completions", endless)
    unlock(page, "secret")
    page.get_by_label("at most").fill("900")
    page.locator("#send").click()
    expect(page.locator("#outcome")).to_contain_text("The answer was cut off at the token limit.")
    expect(page.locator("#outcome")).to_be_in_viewport(ratio=0.9)
    assert page.locator("#answer").evaluate(
        "a => a.scrollTop > 0 && a.scrollHeight - a.scrollTop - a.clientHeight < 2"
    )
    expect(page.locator("#routers tr")).to_have_count(6)
    heights = page.locator("#routers tr").evaluate_all("rows => rows.map(row => row.offsetHeight)")
    assert (max(heights) < 35, page.evaluate("document.documentElement.scrollWidth")) == (True, 320)


def test_a_poll_keeps_a_selection_and_announces_nothing(mesh_with_keys, page):
    unlock(page, "secret")
    page.locator("#prefill .rank").first.select_text()
    selected = page.evaluate("getSelection().toString()")
    page.evaluate(WATCH_LIVE_REGIONS)
    for prompt in [fresh_prompt(200)] * 2:
        mesh_with_keys.client.generate(prompt, max_tokens=2)
    hits = mesh_with_keys.group("prefill")["pool_hit_tokens"]
    expect(page.locator("#prefill .hits")).to_contain_text(f"{hits} tokens")
    assert (page.evaluate("[getSelection().toString(), changes]"), "pid" in selected) == ([selected, 0], True)


def test_a_gateway_that_is_frozen_or_has_no_router_is_reported_in_plain_words(mesh_with_keys, page):
    unlock(page, "secret")
    expect(page.locator("#state")).to_have_text("ready")
    with frozen(*(pid for pid in mesh_with_keys.services() if command_of(pid) == "gateway")):
        expect(page.locator("#health")).to_have_text(
            "out of date The gateway or its router is not answering."
        )
    with Process("gateway", "--port", 0, "--address", f"127.0.0.1:{free_port()}") as alone:
        status, body = http("http://{}/status".format(alone.wait_for(r"ready at (\S+)")[1]))
    page.route("**/status", lambda route: route.fulfill(status=status, body=body))
    expect(page.locator("#why")).to_have_text("No router answers.")


def test_a_group_that_died_a_minute_ago_is_still_shown(mesh_with_keys, page):
    def a_minute_later(route):
        status = mesh_with_keys.client.status()
        route.fulfill(json=status | {"time": status["time"] + 60})

    unlock(page, "secret")
    expect(page.locator("#state")).to_have_text("ready")
    victim = mesh_with_keys.group("prefill")
    with frozen(mesh_with_keys.process.pid):  # so that `serve` does not restart it yet
        os.kill(victim["pids"][0], signal.SIGKILL)
        expect(page.locator("#health")).to_have_text("degraded No prefill group is ready.")
    expect(page.locator("#events")).to_contain_text(f"has replaced {victim['id']}")
    page.route("**/status", a_minute_later)
    page.reload()
    expect(page.locator("#state")).to_have_text("ready")
    expect(page.get_by_role("alert")).to_contain_text(f"{victim['id']} was lost: it went away.")
    expect(page.locator("#notice")).to_contain_text("1 minute ago")
    page.get_by_role("button", name="Dismiss").click()
    page.reload()
    expect(page.locator("#events")).to_contain_text(f"{victim['id']} was lost")
    expect(page.locator("#notice")).to_be_hidden()
