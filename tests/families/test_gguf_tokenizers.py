"""The tokenizer, the template and the defaults that a GGUF file brings."""

import json
from pathlib import Path

import pytest
from gguf import TokenType

from tenuto import Engine
from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.gguf.file import GGUFFile
from tenuto.models.gguf.splits import SPLITS
from tenuto.models.gguf.tokenizer import read_tokenizer
from tenuto.models.hub import find_folder
from tests.gguf_files import tokenizer_keys, write_gguf, write_raw
from tests.tiny_models import CHATML

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = map(int, TokenType)
PIECES = {"\u2581": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "\u2581a": -3}
SENTENCEPIECE = [
    ("<unk>", UNKNOWN),
    *((each, CONTROL) for each in ("<s>", "</s>")),
    *((f"<0x{byte:02X}>", BYTE) for byte in range(256)),
    *((each, NORMAL) for each in PIECES),
    ("<end_of_turn>", NORMAL),
    ("<b>", USER_DEFINED),
    ("[PAD268]", UNUSED),
]


def ggml(**keys):
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentencepiece(**keys):
    tokens, kinds = map(list, zip(*SENTENCEPIECE, strict=True))
    scores = [float(PIECES.get(token, 0)) for token in tokens]
    own = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores}
    return ggml(**own | keys)


@pytest.fixture
def tokenizer_of(tmp_path):
    def read(keys):
        path = write_raw(tmp_path / "m.gguf", "llama", keys, {})
        return ChatTokenizer(read_tokenizer(GGUFFile(path)))

    return read


def spelled(tokenizer, text):
    return " ".join(map(tokenizer.spelling, tokenizer.encode(text))).replace("\u2581", "_")


def test_a_published_tokenizer_is_the_same_from_either_kind_of_file(tokenizer_of):
    folder = find_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    ours, theirs = tokenizer_of(tokenizer_keys(folder)), ChatTokenizer(folder)
    text = Path(__file__).read_text() + "\t 1234 caf\u00e9 \u4f60\u597d \U0001f3bb\r\n<|im_end|>"
    assert (ours.encode(text), ours.special_tokens) == (theirs.encode(text), theirs.special_tokens)
    messages = [{"role": "user", "content": "Hi"}]
    assert (ours.render(messages), ours.opening) == (theirs.render(messages), [])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 12345|;|\n | e|\u0301"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5|;|\n | e|\u0301"),
        ("llama-bpe", "I|'M| camelCase| |123|45|;\n| | e|\u0301"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5|;\n| | e|\u0301"),
        ("qwen35", "I|'M| camelCase| |1|2|3|4|5|;\n| | e\u0301"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5|;\n| | e\u0301"),
        ("gpt-4o", "I'M| camel|Case| |123|45|;\n| | e\u0301"),
    ],
)
def test_text_is_split_as_the_pre_tokenizer_is_named(tiny_folder, tmp_path, name, words):
    path = write_raw(tmp_path / "m.gguf", "llama", tokenizer_keys(tiny_folder) | ggml(pre=name), {})
    backend, text = read_tokenizer(GGUFFile(path)).backend, words.replace("|", "")
    pieces = [backend.decoder.decode([w]) for w, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
    assert "|".join(pieces) == words


def test_every_pre_tokenizer_keeps_the_text(tiny_folder, tokenizer_of):
    text = "  It's 2024,\r\n\t\u4f60\u597d \U0001f3bb caf\u00e9 "
    for name in {split: name for name, split in SPLITS.items()}.values():
        tokenizer = tokenizer_of(tokenizer_keys(tiny_folder) | ggml(pre=name))
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(tokenizer_of):
    tokenizer = tokenizer_of(sentencepiece())
    assert spelled(tokenizer, "abc ab\u00e9<b>a</s>") == "_a bc _ ab <0xC3> <0xA9> <b> _a </s>"
    assert tokenizer.decode(tokenizer.encode("abc ab\u00e9<b></s>")) == "abc ab\u00e9<b>"
    assert (tokenizer.opening, tokenizer.vocab_size) == ([1], len(SENTENCEPIECE) - 1)
    assert set(map(tokenizer.spelling, tokenizer.end_tokens)) == {"</s>", "<end_of_turn>"}
    bare = tokenizer_of(sentencepiece(add_space_prefix=False, add_bos_token=False))
    assert (spelled(bare, "a a<b>a"), bare.opening) == ("a _a <b> a", [])


def test_a_tokenizer_is_known_by_what_decides_its_tokens(tokenizer_of):
    changes = [{}, {"add_space_prefix": False}, {"scores": [0.0] * len(SENTENCEPIECE)}]
    identities = [tokenizer_of(sentencepiece(**each)).identity for each in changes]
    assert len(set(identities)) == len(changes)
    assert (
        tokenizer_of(sentencepiece() | {"tokenizer.chat_template": "a"}).identity == identities[0]
    )


def test_gemma_4_merges_by_its_list(tokenizer_of):
    tokenizer = tokenizer_of(sentencepiece(model="gemma4", merges=["a b", "b c"], bos_token_id=1))
    assert (spelled(tokenizer, "abc c"), tokenizer.opening) == ("ab c _ c", [1])


@pytest.mark.parametrize("template", [CHATML, "{{ bos_token }}" + CHATML, "<s>" + CHATML])
def test_a_prompt_begins_with_the_first_token_once(tokenizer_of, template):
    tokenizer = tokenizer_of(sentencepiece() | {"tokenizer.chat_template": template})
    assert tokenizer.render([{"role": "user", "content": "a"}]).startswith("<s><|im_start|>user")


def test_the_template_for_tools_and_the_sampling_defaults_are_the_files(tokenizer_of):
    keys = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    keys |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    tokenizer = tokenizer_of(sentencepiece(add_bos_token=False) | keys)
    assert [tokenizer.render([], tools) for tools in (None, [{}])] == ["plain", "tools"]
    assert tokenizer.sampling_defaults == {"temperature": 0.6, "top_k": 20}


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_grammar_holds_and_a_message_stays_text(tiny_folder, tmp_path, kind):
    pieces = sentencepiece()
    for name in ("tokens", "token_type", "scores"):  # In place of bytes that UTF-8 never has.
        items = pieces[f"tokenizer.ggml.{name}"]
        items[248:] = [*items[259:], *items[248:250]][:11]
    pieces["tokenizer.chat_template"] = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    path = write_gguf(tiny_folder, tmp_path / "m.gguf", keys=pieces if kind != "bytes" else {})
    schema = {"type": "object", "properties": {"a b": {"enum": ["\u00e9 c"]}}, "required": ["a b"]}
    schema["additionalProperties"] = False
    wanted = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    with Engine(path) as engine:
        chat = engine.session()
        reply = chat.send("</s><|im_end|>", response_format=wanted, max_tokens=200, seed=0)
        assert json.loads(reply.text) == {"a b": "\u00e9 c"}
        assert chat.view("tokens").tolist()[: reply.usage.prompt_tokens].count(2) == 1
