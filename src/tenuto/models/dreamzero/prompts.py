"""From an instruction to token ids, by way of the template that the model was trained with."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import digest
from tenuto.models.dreamzero.checkpoint import reading
from tenuto.models.hub_cache import find_snapshot
from tenuto.models.wan.text import PromptTokenizer

PromptSource = str | PathLike[str] | Mapping[str, str]

_PLACEHOLDER = "{instruction}"
_HUB_TOKENIZER = "google/umt5-xxl"
_FORMAT = '{"template": "... {instruction} ...", "negative": "..."}'


class Prompts:
    def __init__(self, folder: Path, source: PromptSource | None, max_tokens: int) -> None:
        self.template, self.negative = _read_strings(folder, source)
        with reading(_find_tokenizer(folder)) as path:
            self.tokenizer_digest = digest(json.loads(path.read_bytes()))
        self._tokenise = PromptTokenizer(path, max_tokens)
        self.negative_ids = self._tokenise(self.negative, "the negative prompt")

    def ids(self, instruction: str) -> list[int]:
        """With the end token and no padding."""
        text = self.template.replace(_PLACEHOLDER, instruction.lower())
        return self._tokenise(text, "the prompt, in its template,")


def _read_strings(folder: Path, source: PromptSource | None) -> tuple[str, str]:
    strings: object = source
    name = "prompts"
    if source is None or isinstance(source, str | PathLike):
        path = folder / "prompts.json" if source is None else Path(source).expanduser()
        name = str(path)
        try:
            strings = json.loads(path.read_bytes())
        except FileNotFoundError as error:
            raise NotFound(
                f"DreamZero needs its prompts, and {path} does not exist; write {_FORMAT} there, "
                "or give another file with prompts= or --prompts (see docs/dreamzero.md)"
            ) from error
        except (OSError, ValueError) as error:
            raise InvalidInput(f"cannot read {path}: {error}; it should hold {_FORMAT}") from error
    match strings:
        case {"template": str(template), "negative": str(negative)} if _PLACEHOLDER in template:
            return template, negative
        case {"template": str(), "negative": str()}:
            cause = f"its template has no {_PLACEHOLDER}"
        case {"template": str()}:
            cause = 'it has no string named "negative"'
        case _:
            cause = 'it has no string named "template"'
    raise InvalidInput(f"cannot use {name}: {cause}; it should hold {_FORMAT}")


def _find_tokenizer(folder: Path) -> Path:
    local = folder / "tokenizer" / "tokenizer.json"
    if local.parent.exists():
        return local
    try:
        return find_snapshot(_HUB_TOKENIZER, [local.name]) / local.name
    except NotFound as error:
        raise NotFound(
            f"{folder} has no tokenizer, and {_HUB_TOKENIZER}'s could not be fetched ({error}); "
            f"save its {local.name} as {local}"
        ) from error
