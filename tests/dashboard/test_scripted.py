"""The page before one small server, whose model sees images and says what a test tells it to."""

import json
import threading

import pytest
from playwright.sync_api import expect

import tenuto
from tenuto.ops import Model
from tenuto.serve import create_app
from tenuto.state import FixedState, LatentBuffer, State
from tests.dashboard.support import HTML, Site, box, click, create, outline, send
from tests.serve.puppet import Puppet
from tests.serve.support import CALL, WEATHER, picture, user
from tests.video.tiny import TEMPLATE, tiny_smolvlm

THINKING = TEMPLATE.replace(
    "{% if message.content is string %}",
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n"
    "{% endif %}{% if message.content is string %}",
)
LONG = "On and on. " * 50


@pytest.fixture(scope="module")
def _served(browser, tmp_path_factory):
    folder = tiny_smolvlm(tmp_path_factory.mktemp("model"), text={"max_position_embeddings": 4096})
    (folder / "chat_template.jinja").write_text(THINKING)
    with tenuto.Engine(folder, memory="64MiB", keep_turns=4) as engine:
        engine.model.decoder = Puppet(engine.model)
        with Site(create_app(engine)) as site:
            yield engine, site


@pytest.fixture
def engine(_served):
    engine = _served[0]
    yield engine
    engine.model.decoder.direct()
    for each in engine.sessions():
        engine.session(each.id).delete()


@pytest.fixture
def site(_served, engine):
    return _served[1]


@pytest.fixture
def direct(engine):
    return engine.model.decoder.direct


def chat_of(engine, id, turns):
    chat = engine.session(id)
    for turn in range(turns):
        chat.append([*user(f"Question {turn + 1}"), {"role": "assistant", "content": "Yes."}])
    return chat


def visit(page, site, id):
    page.goto(f"{site.url}/#session={id}")
    expect(page.locator("#subtitle")).to_contain_text("turn")


def choose(page, id):
    page.get_by_role("treeitem", name=id).click()


def test_a_rewind_undoes_only_what_was_confirmed(page, site, engine):
    chat = chat_of(engine, "a", 4)
    visit(page, site, "a")
    page.get_by_role("button", name="Rewind", exact=True).dblclick(delay=110)
    click(page, "Cancel")
    for _ in range(2):  # Rewind has the focus, and then Cancel.
        page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert chat.turns == 4
    click(page, "Rewind")
    page.get_by_role("button", name="Undo 1 turn").dblclick(delay=110)
    expect(page.locator("#subtitle")).to_contain_text("3 turns")
    expect(box(page)).to_be_focused()

    page.get_by_role("button", name="Rewind to here").first.click()
    chat.rewind()
    chat.append(user("From elsewhere"))
    click(page, "Undo 2 turns")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("has changed meanwhile")
    assert chat.turns == 3


def test_escape_works_from_anywhere_and_says_what_happened(page, site, engine, direct, monkeypatch):
    chat = engine.session("a")
    visit(page, site, "a")
    direct(say=LONG, delay=0.1)
    send(page, "Hello", max_tokens=999)
    expect(page.locator(".streaming .text")).to_contain_text("On")
    page.get_by_role("treeitem").focus()
    page.keyboard.press("Escape")
    expect(page.locator("#usage")).to_contain_text("Stopped, and rolled back")
    expect(box(page)).to_have_value("Hello")
    assert chat.turns == 0

    # This turn's commit is being written to a slow store when Escape comes.
    residency, writing, written = engine._runtime.residency, threading.Event(), threading.Event()
    replace = residency.replace
    monkeypatch.setattr(residency, "is_durable", lambda history: True)
    monkeypatch.setattr(
        residency, "replace", lambda *given: (writing.set(), written.wait(60), replace(*given))
    )
    direct(say="Done.")
    page.keyboard.press("Enter")
    assert writing.wait(60)
    page.keyboard.press("Escape")
    expect(page.locator("#usage")).to_contain_text("Asking the server")
    page.keyboard.press("Enter")
    written.set()
    expect(page.locator("#usage")).to_contain_text("Too late to stop")
    expect(page.locator(".text")).to_have_text(["Hello", "Done."])
    expect(box(page)).to_have_value("")
    assert chat.turns == 1


def test_the_tree_survives_deleted_and_reused_names(page, site, engine):
    first = engine.session("chat-1")
    (middle := first.fork("middle")).fork("last")
    middle.delete()
    visit(page, site, "last")
    expect(page.locator("#subtitle")).to_contain_text("forked from middle (deleted)")
    assert outline(page) == [("chat-1", 1), ("last", 2)]

    first.fork("twin")
    choose(page, "chat-1")
    click(page, "Delete")
    click(page, "Delete session")
    expect(page.locator("#title")).to_have_text("last")
    expect(box(page)).to_be_focused()
    click(page, "New session")
    click(page, "Create")
    expect(page.locator("#title")).to_have_text("chat-1")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert outline(page) == [("chat-1", 1), ("last", 1), ("twin", 1)]


def test_every_kept_turn_has_its_number_and_verbs(page, site, engine, direct):
    chat = chat_of(engine, "a", 2)
    chat.observe(picture("red"))
    direct(say="Red.")
    chat.send("What colour?")
    chat.append([*user("Sure?"), *[{"role": "assistant", "content": "Yes."}] * 2])
    chat.observe(picture("blue"))
    visit(page, site, "a")
    labels = ["turn 2, the oldest kept", "turn 4", "turn 5", "turn 6"]
    expect(page.locator(".message footer span")).to_have_text(labels)
    expect(page.locator(".images")).to_have_text(["1 image"] * 2)
    page.get_by_role("listitem").filter(has_text="Red.").get_by_text("Fork here").click()
    click(page, "Create fork")
    expect(page.locator("#subtitle")).to_contain_text("forked from a at turn 4")
    assert engine.session("a-1").messages[-1]["content"] == "Red."


def test_a_conversations_edits_are_turns_that_can_be_undone(page, site, engine):
    def call(method, path="", **body):
        return page.request.fetch(f"{site.url}/v1/conversations{path}", method=method, data=body)

    id = call("POST", items=user("One")).json()["id"]
    two, _ = call("POST", f"/{id}/items", items=user("Two") + user("Three")).json()["data"]
    visit(page, site, id)
    call("DELETE", f"/{id}/items/{two['id']}")
    call("POST", f"/{id}", metadata={"topic": "counting"})
    expect(page.locator(".user .text")).to_have_text(["One", "Three"])
    expect(page.locator("#messages footer span")).to_have_text([f"turn {n}" for n in range(1, 5)])
    expect(page.get_by_role("treeitem").locator(".inherited")).to_have_count(0)
    page.get_by_role("listitem").filter(has_text="turn 2").get_by_text("Rewind to here").click()
    click(page, "Undo 2 turns")
    expect(page.locator(".user .text")).to_have_text(["One", "Two", "Three"])


def test_a_session_opened_during_an_outage_shows_after_it(page, site, engine):
    chat_of(engine, "a", 0), chat_of(engine, "b", 1)
    visit(page, site, "a")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    site.stop()
    try:
        send(page, "Into the void")
        choose(page, "b")
        expect(page.locator("#problem")).to_contain_text("cannot be reached")
    finally:
        site.start()
    expect(page.locator(".text")).to_have_text(["Question 1", "Yes."])
    expect(page.locator("#problem")).to_be_empty()
    choose(page, "a, 0 turns, unsent message")
    expect(box(page)).to_have_value("Into the void")


def test_typed_text_outlasts_a_reload_and_a_delete_from_elsewhere(page, site, engine, direct):
    chat, _ = engine.session("a"), engine.session("b")
    visit(page, site, "a")
    direct(say=LONG, delay=0.1)
    send(page, "Sent", max_tokens=999)
    expect(page.locator(".streaming .text")).to_contain_text("On")
    box(page).fill("Typed since")
    page.reload()
    expect(page.locator("#usage")).to_contain_text("The reload stopped the reply")
    expect(box(page)).to_have_value(typed := "Sent\nTyped since")

    chat.delete()
    expect(page.locator("#problem")).to_contain_text("has been deleted")
    choose(page, "b")
    expect(box(page)).to_have_value("")
    choose(page, "a, unsent message")
    expect(page.locator("#problem")).to_contain_text("has been deleted")
    create(page, "New session", "c")
    expect(box(page)).to_have_value(typed)
    assert outline(page) == [("b", 1), ("c", 1)]


def test_a_new_session_is_always_new(page, site, engine):
    for number in range(500):
        engine.session(f"a{number}")
    chat_of(engine, "chat-1", 1)
    page.goto(site.url)
    expect(page.locator("#session-count")).to_have_text("500+")
    page.locator("#new").click()
    form = page.locator("#new-dialog")
    expect(name := form.get_by_label("Name")).to_have_value("chat-2")
    for typed, complaint in ((" chat-1", "already exists"), ("  ", "1 to 512 characters")):
        name.fill(typed)
        name.press("Enter")
        expect(form.get_by_role("alert")).to_contain_text(complaint)
    form.get_by_label("System prompt").fill("Be brief.")
    name.fill(" mine ")
    name.press("Enter")
    expect(page.locator(".row[aria-selected=true] .name")).to_have_text("mine")
    expect(form).to_be_hidden()
    assert engine.session("mine", create=False).messages[0]["content"] == "Be brief."
    page.locator("#more").click()
    expect(page.locator(".row")).to_have_count(502)
    page.locator("#new").click()
    expect(name).to_have_value("chat-2")
    expect(form.get_by_label("System prompt")).to_have_value("")


def test_a_phone_has_the_box_and_the_outcome_on_its_first_screen(page, site, engine, direct):
    for id in "abcdefghijkl":
        engine.session(id)
    page.set_viewport_size({"width": 360, "height": 640})
    visit(page, site, "a")
    expect(page.locator("#composer")).to_be_in_viewport(ratio=1)
    click(page, "List")
    choose(page, "l, 0 turns")
    expect(page.get_by_role("tree")).to_be_hidden()
    direct(say=LONG)
    send(page, "Hello\n" * 30)
    expect(usage := page.locator("#usage")).to_contain_text("cut off")
    for width, height in ((360, 640), (900, 400)):
        page.set_viewport_size({"width": width, "height": height})
        expect(usage).to_be_in_viewport(ratio=1)
        expect(page.get_by_text("turn 1", exact=True)).to_be_in_viewport()
        expect(page.locator("#composer")).to_be_in_viewport(ratio=1)


def test_reasoning_is_folded_and_calls_are_shown(page, site, engine, direct):
    chat = engine.session("a", tools=[WEATHER])
    visit(page, site, "a")
    direct(say=f"<think>\nIt may *rain*. {LONG[:99]}\n</think>\n\nOne moment.\n{CALL}", delay=0.1)
    send(page, "Umbrella?", max_tokens=999)
    expect(thought := page.locator(".streaming .reasoning")).to_contain_text("It may")
    expect(thought).to_be_hidden()
    page.get_by_text("Reasoning…").click()
    engine.model.decoder._delay = 0
    expect(page.locator(".call")).to_have_text('Calls weather{"city": "Oslo"}')
    expect(page.locator(".reasoning em")).to_be_visible()

    [call] = chat.messages[-1]["tool_calls"]
    chat.append([{"role": "tool", "tool_call_id": call["id"], "content": "Wet"}])
    page.reload()
    expect(page.locator(".tool .said")).to_have_text("Result of weatherWet")
    expect(page.locator(".call code")).to_have_text(json.dumps({"city": "Oslo"}))
    expect(page.locator(".reply .text")).to_have_text("One moment.")
    expect(page.locator(".reasoning em")).to_be_hidden()


def test_markdown_is_drawn_but_runs_and_fetches_nothing(page, site, engine):
    there = f"{site.url}/fetched"
    replies = [
        "# Title\n\n1. **One**\n\n```py\nif a < b:\n    pass\n```\n\n|x|y|\n|-|-:|\n|1|2|",
        f"![cat]({there}) <img src={there}> <link rel=prefetch href={there}>\n\n{HTML}\n\n"
        f'[a](javascript:alert(1)) [b](data:text/html,x) [c](v1/stats) [d](<{there}"onclick="x>)',
        ("x|" * 200 + "\n" + "-|" * 200 + "\n" + "x\n" * 320 + "\n") * 2,
    ]
    messages = [*user("*as typed*"), *({"role": "assistant", "content": each} for each in replies)]
    engine.session("a", messages=messages)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    visit(page, site, "a")
    expect(page.locator(".user .text")).to_have_text("*as typed*")
    drawn, hostile, huge = page.locator(".reply .text").all()
    expect(drawn.locator("h1, ol strong")).to_have_text(["Title", "One"])
    expect(code := drawn.locator("pre code")).to_have_js_property(
        "textContent", "if a < b:\n    pass\n"
    )
    assert "monospace" in code.evaluate("node => getComputedStyle(node).fontFamily")
    expect(drawn.locator("td").last).to_have_css("text-align", "right")

    expect(hostile.locator(":not(p, a), [onclick]")).to_have_count(0)
    expect(hostile.get_by_role("link")).to_have_text(["[image] cat", "d"])
    expect(huge.locator(".plain")).to_have_js_property("textContent", replies[2])
    assert not any("fetched" in url for url in requests)


class Recorder(Model):
    def new_state(self, pool):
        return State(frames=LatentBuffer(), label=FixedState())

    def start(self, state, /, label=None):
        state.label.commit(label)

    def turn(self, state, request, /):
        state.frames.append(request)
        yield


def test_any_models_sessions_are_shown_made_forked_and_rewound(page, host):
    with tenuto.Engine(Recorder()) as engine:
        arm = engine.session("arm")
        for frame in (111, 222, HTML[:20]):
            arm.send(frame)
        page.goto(host(create_app(engine)))
        expect(frames := page.get_by_role("row", name="frames")).to_contain_text(HTML[:10])
        expect(page.locator("#rate-unit")).to_have_text("turns a second")
        expect(page.locator("#composer")).to_be_hidden()

        page.get_by_role("listitem").filter(has_text="turn 2").get_by_text("Fork here").click()
        click(page, "Create fork")
        expect(page.locator("#subtitle")).to_contain_text("forked from arm at turn 2")
        click(page, "Rewind")
        click(page, "Undo 1 turn")
        expect(frames).not_to_contain_text("222")
        expect(page.locator("#transcript")).to_be_focused()
        assert (engine.session("arm-1").view("frames"), arm.turns) == ([111], 3)

        click(page, "New session")
        page.get_by_label("Settings").fill('{"label": "left hand"}')
        click(page, "Create")
        expect(page.get_by_role("row", name="label")).to_contain_text("left hand")
