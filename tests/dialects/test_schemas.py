"""Schemas as pydantic and zod write them, and ones that would exhaust the grammar's compiler."""

import json
from pathlib import Path
from typing import Literal

import pytest
from pydantic import UUID4, BaseModel

import tenuto
from tests.dialects.published import calls_of, say, scripted_engine
from tests.tiny_models import CHATML

ID = "0b9e6f6c-7a54-4d0e-8a55-3f5d1c2b9a10"


class Order(BaseModel):
    id: UUID4
    file: Path
    tags: set[str]
    stock: dict[Literal["tea", "cake"], int]
    parts: list["Order"]


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with scripted_engine(tmp_path_factory.mktemp("model"), CHATML) as engine:
        yield engine


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def forced(schema, **more):
    function = {"name": "f", "parameters": schema, **more}
    return {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}


def test_a_pydantic_model_takes_its_own_values_and_no_others(engine):
    order = {"id": ID, "file": "/a", "tags": ["x"], "stock": {"tea": 1}}
    text = json.dumps(order | {"parts": [order | {"parts": []}]})
    options = formatted(Order.model_json_schema())
    assert say(engine, text, **options).text == text
    for right, wrong in (("-4d0e", "-1d0e"), ('"tea"', '"jam"')):
        end = text.index(right) + len(right)
        assert wrong not in say(engine, text.replace(right, wrong), max_tokens=end, **options).text


def test_zods_records_and_emails_are_enforced(engine):
    email = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[\w.]+$"}
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object"}
    schema |= {"propertyNames": {"type": "string"}, "additionalProperties": email}
    text = '{"ada": "ada@example.com"}'
    assert say(engine, text, **formatted(schema)).text == text
    schema["propertyNames"] = {"type": "string", "pattern": "^[b-z]+$"}
    assert say(engine, text, max_tokens=3, **formatted(schema)).text != text[:3]


def test_a_look_ahead_is_let_through_only_in_a_tool_that_is_not_strict(engine):
    schema = {"properties": {"key": {"type": "string", "pattern": "^(?=.*[0-9]).+$"}}}
    call = '<tool_call>\n{"name": "f", "arguments": {"key": "a1"}}\n</tool_call>'
    assert calls_of(say(engine, call, **forced(schema))) == [("f", {"key": "a1"})]
    with pytest.raises(tenuto.InvalidInput, match="cannot be enforced"):
        say(engine, call, **forced(schema, strict=True))


def chain(length, link):
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "null"}}}


def holding(part):
    return {"type": "object", "properties": {"a": part}, "required": ["a"]}


@pytest.mark.parametrize("options", [formatted, forced])
@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (chain(1000, holding), "nests past 128"),
        (chain(1000, dict), "nests past 128"),
        (chain(1000, lambda part: {"anyOf": [part, {"$ref": "#"}]}), "nests past 128"),
        ({"properties": {str(n): {} for n in range(5000)}}, "over 500 properties"),
        ({"properties": {"a": {"const": list(range(50_000))}}}, "over 10000 parts"),
        ({"$ref": "https://example.com/schema.json"}, "no part for the"),
    ],
)
def test_a_schema_past_the_limits_is_refused(engine, options, schema, reason):
    with pytest.raises(tenuto.InvalidInput, match=reason):
        engine.session().send("Hi", **options(schema))


def test_a_schema_at_the_limit_is_enforced(engine):
    reply = engine.session().send("Hi", max_tokens=30, **formatted(chain(62, holding)))
    assert reply.text == '{"a": ' * 5
