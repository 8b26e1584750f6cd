"""A turn tokenises only what it adds, and gets the tokens that the whole template would give."""

import random
import shutil

import pytest

from tenuto import Engine
from tenuto.api import load_model
from tenuto.models.chat.template import ChatTemplate
from tenuto.models.chat.tokenizer import ChatTokenizer
from tests.tiny_models import CHATML

TEMPLATES = {
    "apart": CHATML,
    "numbered": CHATML.replace("message['role']", "(loop.index | string)"),
    "counted": "{{ messages | length // 8 }}" + CHATML,
    "last only": CHATML.replace("message['content']", "message.content[: 99 if loop.last else 2]"),
}


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        *((text, name in ("apart", "last only")) for name, text in TEMPLATES.items()),
        (CHATML.replace("in messages", "in messages[-200:]"), False),
        ("{{ 'Long.' if messages | length > 300 }}" + CHATML, False),
        ("{{ 'Long.' if messages | length > 3000 }}" + CHATML, False),
        (
            "{{ 'Called.' if messages | selectattr('role', 'eq', 'system') | list | length > 1 }}"
            + CHATML,
            False,
        ),
        (CHATML.replace("message['role']", "(loop.previtem or message).role"), True),
    ],
)
def test_only_a_template_that_ignores_the_middle_is_rendered_in_part(
    template, expected, tiny_folder
):
    assert ChatTemplate(ChatTokenizer(tiny_folder), template).ignores_middle == expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_turn_has_the_tokens_of_the_whole_template(name, tiny_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATES[name])
    model, rng, encoded = load_model(folder), random.Random(0), []
    encode = model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer, "encode", lambda text: encoded.append(text) or encode(text)
    )
    with Engine(model) as engine:
        chat = engine.session(system="Be brief.")
        for turn in range(36):
            if turn == 20:
                chat.rewind(3)
            options = {"instructions": "Shout."} if turn == 25 else {}
            encoded.clear()
            reply = chat.send("ab "[: rng.randint(1, 3)], max_tokens=2, seed=turn, **options)
            assert sum(map(len, encoded)) < 150 or name == "counted" or turn in (25, 26)
            system = [{"role": "system", "content": "Shout."}] if options else []
            whole = encode(model.template.render(system + chat.messages[:-1], []))
            assert chat.token_ids == whole + reply.token_ids
