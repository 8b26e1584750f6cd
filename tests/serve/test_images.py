"""Images and frames over HTTP, through OpenAI's own client where it has the route."""

import asyncio
import io
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import openai
import pytest
from PIL import Image

import tenuto
from tenuto.serve.http import remote_images
from tenuto.serve.http.remote_images import RemoteImages, is_public
from tests.media.clips import clip
from tests.serve.support import GREEDY, data_url, error_of, events, image_part, picture, user

RED, BLUE = picture("red"), picture("blue")
QUESTION = {"type": "text", "text": "What is this?"}


def asking(url):
    return [image_part(url), QUESTION]


def scores(completion):
    return [each.logprob for each in completion.choices[0].logprobs.content]


@pytest.fixture(scope="module")
def library(seeing_folder):
    """What the library answers to the same content."""
    with tenuto.Engine(seeing_folder, memory="16MiB") as engine:
        yield lambda *content: engine.session().send(list(content), **GREEDY)


def test_every_route_answers_a_data_url_as_the_library_answers_its_file(seeing, library):
    expected, content = library(RED, QUESTION), asking(data_url(RED))
    assert expected.logprobs != library(BLUE, QUESTION).logprobs
    assert scores(seeing.chat(user(content), logprobs=True)) == expected.logprobs

    parts = [{"type": "input_image", "image_url": data_url(RED), "detail": "auto"}]
    parts += [QUESTION | {"type": "input_text"}]
    options = {"model": "m", "temperature": 0, "max_output_tokens": 12}
    response = seeing.client.responses.create(input=user(parts), top_logprobs=1, **options)
    assert [each.logprob for each in response.output[0].content[0].logprobs] == expected.logprobs
    later = seeing.client.responses.create(
        input="Why?", previous_response_id=response.id, **options
    )
    assert later.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens

    path = f"/v1/sessions/{seeing.post('/v1/sessions')['id']}"
    streamed = seeing.http.post(f"{path}/turns", json={"content": content, "stream": True} | GREEDY)
    assert events(streamed)[-2]["reply"]["logprobs"] == expected.logprobs
    assert [part["type"] for part in seeing.get(path)["messages"][0]["content"]] == [
        "image",
        "text",
    ]


def test_only_the_same_image_is_reused(seeing):
    usages = [seeing.chat(user(asking(data_url(picture(c))))).usage for c in ("tan", "tan", "pink")]
    _, again, other = (usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert again == usages[1].prompt_tokens - 1 and other < again - 16


def test_observed_frames_are_what_a_later_question_is_about(seeing, library):
    path = f"/v1/sessions/{seeing.post('/v1/sessions')['id']}"
    first = seeing.post(f"{path}/observe", content=[image_part(data_url(RED))])
    second = seeing.http.post(f"{path}/observe", content=BLUE).raise_for_status().json()
    assert (first["turns"], second["turns"]) == (1, 2)
    reply = seeing.post(f"{path}/turns", content=[QUESTION], **GREEDY)
    assert reply["logprobs"] == library(RED, BLUE, QUESTION).logprobs
    assert reply["usage"]["cached_tokens"] > 32

    seeing.http.post(f"{path}/observe", content=clip([0, 1, 2])).raise_for_status()
    assert len(seeing.get(path)["messages"][-1]["content"]) == 3


def test_an_observation_sent_again_with_its_key_is_not_added_twice(seeing):
    path = f"/v1/sessions/{seeing.post('/v1/sessions')['id']}"

    def observe(image):
        return seeing.http.post(f"{path}/observe", content=image, headers={"Idempotency-Key": "1"})

    first = observe(RED).raise_for_status().json()
    assert observe(RED).json() == first
    assert error_of(observe(BLUE), 409)["code"] == "conflict"
    assert seeing.get(path)["turns"] == 1


def test_observed_frames_are_shared_only_within_a_salt(seeing):
    def cached(query):
        path = f"/v1/sessions/{seeing.post('/v1/sessions')['id']}/observe{query}"
        return seeing.http.post(path, content=picture("gold")).json()["usage"]["cached_tokens"]

    assert [cached(query) > 16 for query in ("?cache_salt=a", "", "?cache_salt=a")] == [0, 0, 1]


def test_a_stream_of_frames_outlasts_its_window(seeing):
    path = f"/v1/sessions/{seeing.post('/v1/sessions', window=128, recall=0)['id']}"
    seeing.http.post(f"{path}/observe", content=clip(range(10))).raise_for_status()
    assert seeing.post(f"{path}/turns", content="Well?", max_tokens=1)["dropped_tokens"] > 0


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b'{"content": []}', b'{"content": "x"}', b"text", RED[:60]], ids=len
)
def test_a_bad_observation_changes_nothing(seeing, body):
    path = f"/v1/sessions/{seeing.post('/v1/sessions')['id']}"
    error_of(seeing.http.post(f"{path}/observe", content=body), 400)
    assert seeing.get(path)["turns"] == 0


def test_a_model_of_text_refuses_images_and_fetches_none(server, site):
    with pytest.raises(openai.BadRequestError, match="must be text"):
        server.chat(user(asking(f"{site.url}/red")))
    path = f"/v1/sessions/{server.post('/v1/sessions')['id']}/observe"
    assert "only text" in error_of(server.http.post(path, content=RED), 400)["message"]
    assert site.asked == []


def test_no_request_reads_a_local_file(seeing, tmp_path):
    (file := tmp_path / "red.png").write_bytes(RED)
    (video := tmp_path / "clip.ts").write_bytes(clip([0, 1], "mpegts"))
    path = f"/v1/sessions/{seeing.post('/v1/sessions')['id']}"
    parts = [image_part(str(file)), image_part(file.as_uri())]
    parts += [{"type": "image", name: str(file)} for name in ("id", "path", "url", "image")]
    for part in parts:
        for route, body in {
            "/v1/chat/completions": {"messages": user([part])},
            "/v1/responses": {"input": user([part])},
            "/v1/sessions": {"messages": user([part])},
            f"{path}/turns": {"content": [part]},
            f"{path}/observe": {"content": [part]},
        }.items():
            error_of(seeing.http.post(route, json=body), 400)
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{video.as_uri()}\n#EXT-X-ENDLIST\n"
    for text in (str(file), playlist, f"ffconcat version 1.0\nfile {video}\n"):
        error_of(seeing.http.post(f"{path}/observe", content=text), 400)
    assert seeing.get(path)["turns"] == 0


def test_the_body_has_room_for_a_large_photograph_but_not_for_as_much_else(seeing):
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "bmp")
    assert len(url := data_url(file.getvalue())) > 10 * 2**20
    assert seeing.chat(user(asking(url))).usage.completion_tokens
    for body in (b"[" + b"0," * 5 * 2**20 + b"0]", bytes(64 * 2**20 + 1)):
        error_of(seeing.http.post("/v1/chat/completions", content=body), 413)


class Site(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, argument = self.path[1:].partition("/")
        moved = {
            "hops": f"/hops/{int(argument) - 1}"
            if argument.isdigit() and int(argument)
            else "/red",
            "renamed": f"http://localhost:{self.server.server_port}/red",
            "file": "file:///red.png",
        }.get(name)
        self.send_response(302 if moved else 404 if name == "absent" else 200)
        self.send_header("Location", moved or "")
        self.end_headers()
        if name == "slow":
            self.server.may_answer.wait()
        self.wfile.write(b"" if moved else RED)

    def log_message(self, *_):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.url, site.asked = f"http://127.0.0.1:{site.server_port}", []
        site.may_answer, site.handle_error = threading.Event(), lambda *_: None
        threading.Thread(target=site.serve_forever, args=[0.01]).start()
        yield site
        site.may_answer.set()
        site.shutdown()


def test_a_url_is_not_fetched_unless_the_operator_allows_it(speaking, site):
    with pytest.raises(openai.BadRequestError, match="--image-host"):
        speaking.chat(user(asking(f"{site.url}/red")))
    assert site.asked == []


def test_an_allowed_url_is_fetched_once_on_every_route(seeing, site, library):
    url, expected = f"{site.url}/red", library(RED, QUESTION)
    assert scores(seeing.chat(user(asking(url)), n=2, logprobs=True)) == expected.logprobs
    parts = [{"type": "input_image", "image_url": url}] * 2
    seeing.client.responses.create(model="m", input=user(parts), max_output_tokens=1)
    path = f"/v1/sessions/{seeing.post('/v1/sessions', messages=user(asking(url)))['id']}"
    seeing.post(f"{path}/observe", content=[image_part(url)])
    seeing.post(f"{path}/turns", content=asking(url), max_tokens=1)
    assert site.asked == ["/red"] * 5
    assert (
        scores(seeing.chat(user(asking(f"{site.url}/hops/2")), logprobs=True)) == expected.logprobs
    )


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("hops/3", "redirects more than 3"),
        ("renamed", "'localhost' is not one of"),
        ("file", "no http or https"),
        ("absent", "answered 404"),
    ],
)
def test_a_url_that_leads_astray_is_refused(seeing, site, path, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        seeing.chat(user(asking(f"{site.url}/{path}")))
    assert "/red" not in site.asked


def test_a_slow_host_holds_up_no_one_else(seeing, site):
    body = {"messages": user(asking(f"{site.url}/slow"))}
    with seeing.unread_request("/v1/chat/completions", **body):
        while not site.asked:
            time.sleep(0.01)
        assert seeing.chat("Hello").usage.completion_tokens


@pytest.mark.parametrize(
    ("hosts", "limits", "paths", "cause", "fetched"),
    [
        (["*"], {}, ["red"], "is private", 0),
        (["127.0.0.1"], {"MAX_URLS": 1}, ["a", "b"], "may name 1", 0),
        (["127.0.0.1"], {"MAX_BYTES": 2 * len(RED) - 1}, ["a", "b"], "in all", 2),
        (["127.0.0.1"], {"MAX_SECONDS": 0.2}, ["slow"], "within 0.2 seconds", None),
    ],
)
def test_fetching_has_limits(site, monkeypatch, hosts, limits, paths, cause, fetched):
    for name, value in limits.items():
        monkeypatch.setattr(remote_images, name, value)
    with pytest.raises(tenuto.InvalidInput, match=cause):
        asyncio.run(RemoteImages(hosts).inline([{"url": f"{site.url}/{path}"} for path in paths]))
    assert fetched in (None, len(site.asked))


def test_only_public_addresses_count_as_public():
    private = ["10.0.0.1", "100.64.0.1", "169.254.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1"]
    wrapped = ["::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::", "::10.0.0.1"]
    assert not any(map(is_public, private + wrapped))
    assert is_public("11.0.0.1") and is_public("2600::1")


@pytest.mark.parametrize(
    "hosts", ["cdn.example", ["https://cdn.example"], ["cdn.example:80"], [""]]
)
def test_a_host_that_could_never_match_is_refused_at_the_start(hosts):
    with pytest.raises(tenuto.InvalidInput, match="no scheme or port"):
        RemoteImages(hosts)
