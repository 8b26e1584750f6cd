import re
from urllib.parse import quote

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

import tenuto
from tenuto.serve import create_app
from tests.cli.command import SMOLLM
from tests.dashboard.support import HTML, box, click, create, outline, say, send
from tests.serve.process import Server


@pytest.fixture(scope="module")
def process(browser):
    with Server(SMOLLM, "--memory", "64MiB") as server:
        yield server


@pytest.fixture
def server(process):
    yield process
    for session in process.http.get("/v1/sessions").json()["data"]:
        process.http.delete(f"/v1/sessions/{quote(session['id'], safe='')}")


def post(server, path="", **body):
    return server.http.post(f"/v1/sessions{path}", json=body).raise_for_status().json()


def said(server, id):
    messages = server.http.get(f"/v1/sessions/{quote(id, safe='')}").json()["messages"]
    return [message["content"] for message in messages]


def test_chat_fork_rewind_suspend_and_delete(page, server):
    page.goto(server.url)
    expect(page.get_by_text("Start a session")).to_be_visible()
    create(page, "New session", "trip")
    say(page, "What is the capital of France?", 1)
    say(page, "What river runs through it?", 2)
    trip = said(server, "trip")
    expect(page.locator(".user .text")).to_have_text(trip[::2])
    expect(page.locator(".assistant .text").first).to_contain_text("Paris")
    expect(page.locator("#usage")).to_have_text(re.compile(r"[1-9]\d+ of \d+ prompt tokens reused"))

    create(page, "Fork", "detour")
    expect(page.get_by_role("treeitem", name="detour").locator(".inherited")).to_have_count(2)
    click(page, "Rewind")
    click(page, "Undo 1 turn")
    expect(page.locator(".user .text")).to_have_text(trip[:1])
    say(page, "Is it large?", 2)
    expect(page.get_by_role("treeitem", name="detour").locator(".inherited")).to_have_count(1)
    assert said(server, "detour")[2] == "Is it large?"
    assert said(server, "trip") == trip

    click(page, "Suspend")
    expect(page.get_by_role("treeitem", name="detour, 2 turns, suspended")).to_be_visible()
    say(page, "Thanks.", 3)
    expect(page.locator("#subtitle")).to_contain_text("in memory")

    page.get_by_role("button", name="Fork here").nth(1).click()
    click(page, "Create fork")
    expect(page.locator("#subtitle")).to_contain_text("forked from detour at turn 2")
    click(page, "Rewind to here")
    click(page, "Undo 1 turn")
    expect(page.locator(".user .text")).to_have_text(trip[:1])
    assert outline(page) == [("trip", 1), ("detour", 2), ("detour-1", 3)]

    click(page, "Delete")
    click(page, "Delete session")
    expect(page.locator("#title")).to_have_text("detour")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    page.reload()
    expect(page.locator("#title")).to_have_text("detour")


def test_messages_and_ids_full_of_html_show_as_text(page, server):
    post(server, id=HTML, system=HTML, messages=[{"role": "assistant", "content": HTML}])
    page.goto(server.url)
    expect(page.locator("#title")).to_have_text(HTML)
    send(page, HTML)
    expect(page.locator("#subtitle")).to_contain_text("1 turn")
    expect(page.locator(".said .text")).to_have_text([HTML] * 2)
    expect(page.locator(".reply .text").first).to_have_text(HTML.replace("&amp;", "&"))

    click(page, "Fork")
    page.get_by_role("dialog").get_by_label("Name").fill(HTML)
    click(page, "Create fork")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("<img src=x")
    expect(page.get_by_role("dialog").locator("output")).to_have_text(HTML)
    click(page, "Cancel")
    create(page, "Fork", HTML + "2")
    expect(page.locator("#subtitle")).to_contain_text(f"forked from {HTML}")
    expect(page.locator(".row .name")).to_have_text([HTML, HTML + "2"])
    assert page.locator("img[src=x]").count() == 0
    assert page.evaluate("() => window.hacked") is None


def test_a_reply_streams_and_stop_rolls_it_back(page, server):
    def never_ending(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    post(server, id="story")
    page.route("**/turns", never_ending)
    page.goto(server.url)
    expect(page.locator("#rate")).to_have_text("0")
    send(page, story := "Tell me a story.", max_tokens=4000)
    expect(page.locator(".streaming .text")).not_to_be_empty()
    expect(page.locator("#peak")).to_contain_text("peak")
    expect(page.get_by_role("button", name="Rewind", exact=True)).to_be_disabled()
    click(page, "Stop")
    expect(page.locator(".message")).to_have_count(0)
    expect(box(page)).to_have_value(story)
    expect(page.locator("[data-stat=running]")).to_have_text("0")
    assert said(server, "story") == []
    say(page, "Hello.", 1)


def test_a_refused_message_is_explained_and_not_lost(page, server):
    post(server, id="long")
    page.goto(server.url)
    send(page, text := "7 " * 9000)
    expect(page.locator("#problem")).to_contain_text("context")
    expect(box(page)).to_have_value(text)


def test_it_follows_what_other_clients_do(page, server):
    post(server, id="a")
    page.goto(server.url)
    expect(page.locator("#title")).to_have_text("a")
    post(server, "/a/turns", content="Hi", max_tokens=4)
    expect(page.locator(".user .text")).to_have_text(["Hi"])
    resident = server.http.get("/v1/stats").json()["resident_bytes"]
    expect(page.get_by_role("meter")).to_have_attribute("aria-valuenow", str(resident))
    expect(page.locator("#budget")).to_have_text("of 64.0 MiB")


def test_the_keyboard_alone_is_enough(page, server):
    for id in ("chat-10", "chat-9"):
        post(server, id=id)
    page.goto(server.url)
    expect(page.get_by_role("treeitem")).to_have_count(2)
    expect(page.get_by_role("button", name="New session")).to_be_visible()
    for key in ("Tab", "Tab", "Home", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.get_by_role("treeitem", name="chat-10")).to_be_focused()
    expect(page.locator("#subtitle")).to_contain_text("0 turns")
    for key in ("Tab", "Enter", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#subtitle")).to_contain_text("forked from chat-10")
    expect(box(page)).to_be_focused()
    for key in ("H", "Shift+Enter", "i", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".user .text")).to_have_js_property("textContent", "H\ni")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_polling_stops_while_hidden_and_survives_an_outage(page, server):
    def set_hidden(hidden):
        script = """hidden => {
            Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
            document.dispatchEvent(new Event("visibilitychange"));
        }"""
        page.evaluate(script, hidden)

    page.clock.install()
    page.goto(server.url)
    expect(page.get_by_text("Start a session")).to_be_visible()
    set_hidden(True)
    page.evaluate(
        "() => { window.calls = 0; const real = fetch; fetch = (...a) => (calls++, real(...a)) }"
    )
    for _ in range(5):
        page.clock.run_for(20_000)
    assert page.evaluate("() => calls") == 0

    page.context.set_offline(True)
    set_hidden(False)
    expect(page.locator("#connection")).to_contain_text("Offline")
    page.context.set_offline(False)
    expect(page.locator("#connection")).to_have_text("Live")


def test_it_has_a_dark_theme_and_fits_a_phone(page, server):
    post(server, id="x" * 300, system="y" * 300)
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(server.url)
    expect(page.locator(".message")).to_have_count(1)
    assert page.evaluate("() => document.documentElement.scrollWidth") == 360
    for scheme, is_light in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("() => getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", colour)[0]) > 128) == is_light


def test_it_asks_for_a_key_and_works_under_a_prefix(page, host, tiny_model):
    with tenuto.Engine(tiny_model) as engine:
        site = FastAPI()
        site.mount("/tools/llm", create_app(engine, api_keys=["secret"]))
        page.goto(host(site) + "/tools/llm")
        for key, complaint in (("clé", "no spaces or accents"), ("wrong", "refused that key")):
            page.get_by_label("API key", exact=True).fill(key)
            click(page, "Connect")
            expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(complaint)
        page.get_by_label("API key", exact=True).fill(" secret ")
        click(page, "Connect")
        create(page, "New session", "mine")
        say(page, "Hello.", 1)
        page.reload()
        expect(page.get_by_role("treeitem", name="mine, 1 turn")).to_be_visible()
        assert engine.sessions() == []  # The session belongs to the key's tenant.

        box(page).fill("A secret")
        click(page, "Sign out")
        click(page, "Forget and sign out")
        expect(page.get_by_label("API key", exact=True)).to_be_visible()
        assert page.evaluate("() => sessionStorage.length") == 0
        assert "mine" not in page.url + page.content()


def test_a_session_that_no_url_can_name_is_explained(page, host, tiny_model):
    with tenuto.Engine(tiny_model) as engine:
        engine.session("..")
        page.goto(host(create_app(engine)))
        expect(page.locator("#problem")).to_contain_text("No URL can name")
        create(page, "New session", "next")
