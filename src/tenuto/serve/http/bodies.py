"""What the bodies of all routes share. Ranges are checked by the model, for every caller."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, model_validator
from pydantic_core import PydanticCustomError

Item = TypeVar("Item")
# Or pydantic would describe each of a million bad items, and hold up every stream meanwhile.
ListOf = Annotated[list[Item], Field(fail_fast=True)]
DictOf = Annotated[dict[str, Item], Field(fail_fast=True)]


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(required), "properties": properties}


# These schemas are for the OpenAPI page. The model checks the values.
_TEXT = {"type": "string"}
_PART = {
    "anyOf": [
        _object("type", kind, type={"const": kind}, **{kind: value})
        for kind, value in (
            ("text", _TEXT),
            ("image_url", _object("url", url=_TEXT)),
            ("input_audio", _object("data", data=_TEXT, format=_TEXT)),
        )
    ]
}
_CALL = _object("id", "function", id=_TEXT, function=_object(name=_TEXT, arguments=_TEXT))
_MESSAGE = _object(
    "role",
    "content",
    role={"enum": ["user", "system", "developer", "assistant", "tool"]},
    content={"anyOf": [_TEXT, {"type": "array", "items": _PART}]},
    tool_calls={"type": "array", "items": _CALL},
    tool_call_id=_TEXT,
    reasoning_content=_TEXT,
)
_FUNCTION = _object(
    "name", name=_TEXT, description=_TEXT, parameters=_object(), strict={"type": "boolean"}
)
_TOOL = _object("type", "function", type={"const": "function"}, function=_FUNCTION)

FILE = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

Part = Annotated[dict[str, Any], WithJsonSchema(_PART)]
Message = Annotated[dict[str, Any], WithJsonSchema(_MESSAGE)]
Tool = Annotated[dict[str, Any], WithJsonSchema(_TOOL)]


def example(**body: Any) -> ConfigDict:
    """What the OpenAPI page offers to send."""
    return ConfigDict(json_schema_extra={"examples": [body]})


def hint() -> Any:
    """A label or a preference, which asks nothing of the reply."""
    return Field(None, description="Has no effect")


class Body(BaseModel):
    """A field that is not declared is refused. Clients send null for one that they leave out."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is not None:
                if name not in cls.model_fields:  # Pydantic would list every one.
                    raise PydanticCustomError("unknown_field", "{name}", {"name": name[:80]})
                kept[name] = value
        return kept

    def given(self, fields: type["Body"] | None = None) -> dict[str, Any]:
        """What the client sent, or the part of it that `fields` declares."""
        names = self.model_fields_set.intersection((fields or type(self)).model_fields)
        return {name: getattr(self, name) for name in names}


class Adapted(Body):
    adapter: str | None = Field(None, description="One of those in /v1/models")
    adapter_scale: float | None = None


class Sampling(Adapted):
    """The options that go to the model under the same name on every route."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    seed: int | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: DictOf[float] | None = None
    cache_salt: str | None = None
    priority: int | None = None


class Templating(Body):
    """The options that shape a chat's prompt, likewise."""

    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None


class Modelled(Adapted):
    model: str | None = Field(None, description="One of those in /v1/models")
