"""What the bodies of all routes share. Ranges are checked by the model, for every caller."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


class Body(BaseModel):
    """A field that is not declared is refused. Clients send null for one that they leave out."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: value for name, value in given.items() if value is not None}
        return given

    def given(self, fields: type["Body"] | None = None) -> dict[str, Any]:
        """What the client sent, or the part of it that `fields` declares."""
        names = self.model_fields_set.intersection((fields or type(self)).model_fields)
        return {name: getattr(self, name) for name in names}


class Sampling(Body):
    """The options that go to the model under the same name on every route."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    cache_salt: str | None = None
