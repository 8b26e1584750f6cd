"""A checkpoint's tokenizer and chat template."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenuto.errors import InvalidInput
from tenuto.models.chat.dialects.markers import BREAK
from tenuto.models.chat.messages import Message
from tenuto.models.chat.options import sampling_defaults
from tenuto.models.chat.tokenizer_identity import identify, identify_by_file
from tenuto.models.hub import read_json

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:"
    # A reply brings its own space, and must be tokenised again as it was generated.
    "{{ '' if message.role == 'assistant' and message.content[:1].isspace() else ' ' }}"
    "{{ message.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_COUNTED_CHARACTERS = 2**17


class Boundaries(NamedTuple):
    """A template's special tokens before which a text can be cut and encoded in two."""

    pattern: re.Pattern[str]
    tokens: NDArray[np.int64]


class Parts(NamedTuple):
    """What a checkpoint says about its text."""

    backend: Any
    """A `tokenizers.Tokenizer`."""
    identity: str
    templates: str | Mapping[str, str] | None
    named_tokens: Mapping[str, Any]
    """Such as `eos_token`, for templates."""
    end_tokens: set[int]
    sampling_defaults: dict[str, Any]


class ChatTokenizer:
    def __init__(self, source: Path | Parts) -> None:
        parts = _read_folder(source) if isinstance(source, Path) else source
        self._backend, self._folder = parts.backend, source if isinstance(source, Path) else None
        self.is_plain = not parts.templates
        """Whether the model has no chat template, and so continues a plain transcript."""
        self._templates = _by_name(parts.templates or _PLAIN_TEMPLATE)
        self.template = self._templates["default"]
        self._added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: id for id, token in self._added.items()}
        self.special_tokens = {token.content for token in self._added.values() if token.special}
        self.named_tokens = parts.named_tokens
        vocabulary = self._backend.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        self.vocab_size = max(vocabulary.values()) + 1
        """A model may score more tokens, as padding, or fewer, as Gemma 3 1B does."""
        self.end_tokens, self.sampling_defaults = parts.end_tokens, parts.sampling_defaults
        self.identity = parts.identity

    @cached_property
    def former_identity(self) -> str:
        return identify_by_file(self._folder, self._backend) if self._folder else self.identity

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] = {},
        source: str | None = None,
    ) -> str:
        """Run a template on these as they are. `ChatTemplate` makes users' messages fit for it."""
        # `apply_chat_template` copies each message three times, and cannot be given a date.
        from transformers.utils.chat_template_utils import _compile_jinja_template

        if source in (None, self.template):
            source = self._templates.get("tool_use" if tools else "default", self.template)
        given = {"add_generation_prompt": True, "documents": None, **self.named_tokens}
        given |= {**variables, "messages": messages, "tools": tools or None}
        try:
            return str(_compile_jinja_template(source).render(given))
        except Exception as error:
            reason = str(error).encode(errors="ignore").decode()
            raise InvalidInput(f"the chat template refuses these messages: {reason}") from error

    def encode(self, text: str) -> list[int]:
        """No token reaches across a `BREAK`."""
        first, *rest = text.split(BREAK)
        (tokens,) = self._encode([first])
        if rest:
            # SentencePiece puts a space before a text, which a piece in the middle must not get.
            lead, *encoded = self._encode(["\n" + piece for piece in ("", *rest)])
            for piece, led in zip(rest, encoded, strict=True):
                tokens += led[len(lead) :] if led[: len(lead)] == lead else self._encode([piece])[0]
        return tokens

    def encode_text(self, text: str, *, opens: bool) -> list[int]:
        """If it `opens` a sequence, it gets the tokens that the tokenizer starts one with."""
        tokens, opening = self.encode(text), self.opening if opens else []
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # Unlike the backend's `encode`, this lets other threads run.
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def count_at_least(self, text: str, enough: int) -> int:
        """A lower bound on the text's tokens. It stops counting at `enough`."""
        count = 0
        for at in range(0, len(text), _COUNTED_CHARACTERS):
            # A cut can make each character of the token that it falls in a token of its own.
            piece = text[at : at + _COUNTED_CHARACTERS].encode(errors="ignore").decode()
            count += len(self.encode(piece)) - self.longest_token
            if count >= enough:
                break
        return count

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that the tokenizer puts before a text of its own."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    def boundaries(self, template: str) -> Boundaries:
        added, written = self._added.values(), f"{template} {self.named_tokens.get('eos_token')}"
        found = [
            token.content
            for token in added
            if token.special and token.content in written
            if not (token.lstrip or token.single_word or token.normalized)
            if sum(token.content in other.content for other in added) == 1
        ]
        pattern = re.compile("|".join(map(re.escape, found)) or "(?!)")
        return Boundaries(pattern, np.array([self.added_tokens[each] for each in found], np.int64))

    def decode(self, tokens: list[int], *, keep_special: bool = False) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=not keep_special))

    def spelling(self, token: int) -> str:
        return str(self._backend.id_to_token(token))

    def to_json(self, special: Collection[int]) -> str:
        """With these added tokens as special ones, which a grammar never takes for text."""
        content = json.loads(self._backend.to_str())
        for token in content["added_tokens"]:
            token["special"] |= token["id"] in special
        return json.dumps(content)


def _by_name(given: str | Mapping[str, str]) -> dict[str, str]:
    """Some checkpoints have another template for turns with tools."""
    named = {"default": given} if isinstance(given, str) else given
    if "default" not in named:
        raise InvalidInput(f"the chat templates are {sorted(named)}; name one of them default")
    return {name: text.removeprefix("\ufeff") for name, text in named.items()}  # Editors add it.


def _read_folder(folder: Path) -> Parts:
    try:
        tokenizer = _load(folder)
        backend = tokenizer.backend_tokenizer
    except Exception as error:
        raise InvalidInput(f"cannot load the tokenizer in {folder}: {error}") from error
    backend.no_truncation()
    backend.no_padding()
    file = folder / "generation_config.json"
    return Parts(
        backend,
        identify(backend),
        tokenizer.chat_template,
        tokenizer.special_tokens_map,
        _end_tokens(folder) | {tokenizer.eos_token_id} - {None},
        sampling_defaults(read_json(file) if file.exists() else {}, file),
    )


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    config, file = None, folder / "tokenizer_config.json"
    if file.exists() and read_json(file).get("tokenizer_class"):
        # Then transformers needs only the config's names; its own class is slow to import.
        settings = read_json(folder / "config.json")
        names = {key: settings[key] for key in ("model_type", "model_name") if key in settings}
        config = PreTrainedConfig(**names)
        config.name_or_path = str(folder)
    # Where mistral-common is installed, transformers would prefer it to the checkpoint's template.
    return AutoTokenizer.from_pretrained(
        folder, config=config, trust_remote_code=False, mistral_format=False
    )


def _end_tokens(folder: Path) -> set[int]:
    files = [folder / "generation_config.json", folder / "config.json"]
    config = read_json(next(file for file in files if file.exists()))
    tokens = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    return set(tokens) if isinstance(tokens, list) else set() if tokens is None else {tokens}
