"""A checkpoint's tokenizer and chat template."""

from functools import cached_property
from pathlib import Path
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.models.chat.messages import Message
from tenuto.models.chat.tokenizer_identity import identify, identify_by_file
from tenuto.models.chat.transcript import opening
from tenuto.models.hub import read_json

PLAIN_STOP = "\nUser:"
"""Where a model that continues a transcript begins to speak for the other side."""
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}"
    "{{ message.role | capitalize }}:"
    # A reply brings its own space, and must be tokenised again as it was generated.
    "{{ '' if message.role == 'assistant' and message.content[:1].isspace() else ' ' }}"
    "{{ message.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_COUNTED_CHARACTERS = 2**17


class ChatTokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._tokenizer = _load(folder)
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:
            raise InvalidInput(f"cannot load the tokenizer in {folder}: {error}") from error
        self.is_plain = not self._tokenizer.chat_template
        """Whether the model has no chat template, and so continues a plain transcript."""
        if self.is_plain:
            self._tokenizer.chat_template = _PLAIN_TEMPLATE
        elif isinstance(template := self._tokenizer.chat_template, str):
            self._tokenizer.chat_template = template.removeprefix("\ufeff")  # Editors add it.
        self._backend.no_truncation()
        self._backend.no_padding()
        vocabulary = self._backend.get_vocab()
        self.longest_token = max(map(len, vocabulary))
        self.vocab_size = max(vocabulary.values()) + 1
        """A model may score more tokens, as padding, or fewer, as Gemma 3 1B does."""
        self.end_tokens = _end_tokens(folder) | {self._tokenizer.eos_token_id} - {None}
        self.identity, self._folder = identify(self._backend), folder

    @cached_property
    def former_identity(self) -> str:
        return identify_by_file(self._folder, self._backend)

    def render(self, messages: list[Message], tools: list[dict[str, Any]] | None = None) -> str:
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=[*tools] if tools else None,
                add_generation_prompt=True,
                tokenize=False,
            )
        except Exception as error:
            texts = [message["content"] for message in opening(messages)]
            # Gemma's and Mistral's templates take only one system message.
            if len(texts) > 1 and all(isinstance(text, str) for text in texts):
                system = {"role": "system", "content": "\n\n".join(texts)}
                return self.render([system, *messages[len(texts) :]], tools)
            raise InvalidInput(f"the chat template refuses these messages: {error}") from error
        return str(text)

    def encode(self, text: str) -> list[int]:
        # Unlike `encode`, this lets other threads run.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def count_at_least(self, text: str, enough: int) -> int:
        """A lower bound on the text's tokens. It stops counting at `enough`."""
        count = 0
        for at in range(0, len(text), _COUNTED_CHARACTERS):
            # A cut can make each character of the token that it falls in a token of its own.
            count += len(self.encode(text[at : at + _COUNTED_CHARACTERS])) - self.longest_token
            if count >= enough:
                break
        return count

    @property
    def template(self) -> str:
        return str(self._tokenizer.chat_template)

    @cached_property
    def opening(self) -> list[int]:
        """The tokens that the tokenizer puts before a text of its own."""
        encoding = self._backend.encode("a", add_special_tokens=True)
        return list(encoding.ids[: encoding.special_tokens_mask.index(0)])

    @cached_property
    def boundaries(self) -> list[str]:
        """The template's special tokens before which a text can be cut and encoded in two."""
        added = self._backend.get_added_tokens_decoder().values()
        written = f"{self.template} {self._tokenizer.eos_token}"
        return [
            token.content
            for token in added
            if token.special and token.content in written
            if not (token.lstrip or token.single_word or token.normalized)
            if sum(token.content in other.content for other in added) == 1
        ]

    def decode(self, tokens: list[int]) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=True))

    def spelling(self, token: int) -> str:
        return str(self._backend.id_to_token(token))

    def to_json(self) -> str:
        return str(self._backend.to_str())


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
    tokens = config.get("eos_token_id")
    return set(tokens) if isinstance(tokens, list) else set() if tokens is None else {tokens}
