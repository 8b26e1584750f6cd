"""Files that people edit read the same however they were saved.

Keys, piped chats and request bodies are tested beside their readers.
"""

import json

import pytest

from tenuto.models.chat.tokenizer import ChatTokenizer
from tenuto.models.dreamzero.prompts import _read_strings
from tenuto.models.peft import CONFIG, read_adapter
from tests.example_files import write_lora
from tests.tiny_models import CHATML, tiny_llama

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]


def save_as_on_windows(path, value, encoding):
    text = f"\n{json.dumps(value, indent=2, ensure_ascii=False)}\n\n"
    path.write_text(text, encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_prompts(tmp_path, encoding):
    strings = {"template": "Zoë: {instruction}", "negative": "模糊"}
    save_as_on_windows(tmp_path / "prompts.json", strings, encoding)
    assert _read_strings(tmp_path, None) == tuple(strings.values())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_an_adapters_config(tmp_path, encoding):
    before = read_adapter(write_lora(tmp_path, layers=1, width=8)).digest
    save_as_on_windows(tmp_path / CONFIG, json.loads((tmp_path / CONFIG).read_text()), encoding)
    assert read_adapter(tmp_path).digest == before


def test_a_chat_template(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    before = ChatTokenizer(tiny_llama(tmp_path)).render(messages)
    file = tmp_path / "chat_template.jinja"
    file.write_text(f"Ready.\n{CHATML}\n", "utf-8-sig", newline="\r\n")
    assert ChatTokenizer(tmp_path).render(messages) == f"Ready.\n{before}"
