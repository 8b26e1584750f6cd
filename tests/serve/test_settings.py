"""Adapters and windows over HTTP."""

import openai
import pytest
from typer.testing import CliRunner

import tenuto
from tenuto.cli import app
from tests.serve.support import GREEDY, error_of, user


@pytest.fixture(scope="module")
def library(tiny_folder):
    with tenuto.Engine(tiny_folder, memory="16MiB") as engine:
        yield engine


def test_adapters_are_listed_beside_their_model(server):
    models = server.client.models
    assert [(each.id, each.to_dict().get("parent")) for each in models.list()] == [
        ("tiny", None),
        ("poet", "tiny"),
        ("team/judge", "tiny"),
    ]
    assert models.retrieve("team/judge").id == "team/judge"


def test_every_way_to_choose_an_adapter_gives_the_librarys_reply(server, library, adapters):
    def expected(name, scale=1.0):
        return (
            library.session()
            .send("Hi", adapter=name and adapters[name], adapter_scale=name and scale, **GREEDY)
            .logprobs
        )

    def completed(model, **extra):
        completion = server.client.chat.completions.create(
            model=model, messages=user("Hi"), logprobs=True, extra_body=extra, **GREEDY
        )
        return completion.model, [each.logprob for each in completion.choices[0].logprobs.content]

    def turn(settings, **options):
        id = server.post("/v1/sessions", **settings)["id"]
        return server.post(f"/v1/sessions/{id}/turns", content="Hi", **GREEDY, **options)[
            "logprobs"
        ]

    plain, poet, half, judge = (
        expected(None),
        expected("poet"),
        expected("poet", 0.5),
        expected("team/judge"),
    )
    assert len({each[0] for each in (plain, poet, half, judge)}) == 4
    assert completed("tiny") == ("tiny", plain)
    assert completed("team/judge") == ("team/judge", judge)
    assert completed("tiny", adapter="poet") == ("poet", poet)
    assert completed("poet", adapter_scale=0.5) == ("poet", half)
    assert turn({"adapter": "poet", "adapter_scale": 0.5}) == half
    assert turn({"adapter": "poet"}, adapter="team/judge") == judge
    response = server.client.responses.create(
        model="poet", input="Hi", temperature=0, max_output_tokens=12, top_logprobs=1
    )
    assert response.model == "poet"
    assert [each.logprob for each in response.output[0].content[0].logprobs] == poet
    with pytest.raises(
        openai.NotFoundError, match="no model 'poet-v2'; give one of 'tiny', 'poet'"
    ):
        completed("poet-v2")
    with pytest.raises(openai.BadRequestError, match="two adapters"):
        completed("poet", adapter="team/judge")


def test_a_client_cannot_name_an_adapter_by_its_path(server, library, adapters, tmp_path):
    folder, id = str(adapters["poet"]), server.post("/v1/sessions")["id"]
    with library.session(adapter=folder) as session:
        session.save(tmp_path / "file")
    server.http.put("/v1/sessions/uploaded/snapshot", content=(tmp_path / "file").read_bytes())
    for route, body in {
        "chat/completions": {"messages": user("Hi"), "adapter": folder},
        "responses": {"input": "Hi", "adapter": folder},
        "sessions": {"adapter": folder},
        f"sessions/{id}/turns": {"content": "Hi", "options": {"adapter": folder}},
        "sessions/uploaded/turns": {"content": "Hi"},
    }.items():
        message = error_of(server.http.post(f"/v1/{route}", json=body), 404)["message"]
        assert "poet, team/judge" in message


@pytest.mark.parametrize("given", [["folder"], ["=folder"], ["a="], ["a=one", "a=two"]])
def test_a_doubtful_adapter_flag_is_refused_before_anything_loads(given):
    done = CliRunner().invoke(app, ["serve", "./absent", *(f"--adapter={each}" for each in given)])
    assert isinstance(done.exception, tenuto.InvalidInput) and "NAME=PATH" in str(done.exception)


def test_a_session_with_a_window_goes_on_as_the_librarys_does(server, library):
    id, twin = server.post("/v1/sessions", window=128)["id"], library.session(window=128)
    for number in range(4):
        text = f"Question {number}, which is longer than one page of tokens."
        reply = server.post(f"/v1/sessions/{id}/turns", content=text, **GREEDY)
        assert reply["logprobs"] == twin.send(text, **GREEDY).logprobs
    assert reply["dropped_tokens"] > 0
    error_of(server.http.post("/v1/sessions", json={"id": id, "window": 256}), 409)
    error_of(server.http.post("/v1/sessions", json={"window": 0}), 400)
