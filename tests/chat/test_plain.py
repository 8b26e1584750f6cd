import json

import tenuto
from tests.serve.puppet import Puppet
from tests.tiny_models import tiny_llama


def test_a_model_with_no_template_continues_a_transcript_up_to_the_next_speaker(tmp_path):
    file = tiny_llama(tmp_path) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": None}))
    with tenuto.Engine(tmp_path) as engine:
        engine.model.decoder = Puppet(engine.model)
        engine.model.decoder.direct(say=" Hello.\nUser: And you?")
        chat = engine.session(system="Be brief.")
        assert chat.send("Hi.", temperature=0).text == " Hello."
        rendered = engine.model.tokenizer.render(chat.messages)
        assert rendered.endswith("System: Be brief.\nUser: Hi.\nAssistant: Hello.\nAssistant:")
