"""The published templates, and what a model of each family writes."""

import json
import re
from typing import NamedTuple

from tokenizers import Tokenizer

import tenuto
from tests.serve.puppet import Puppet
from tests.tiny_models import tiny_llama

SPAN = {"type": "object", "properties": {"hours": {"type": "integer"}}, "required": ["hours"]}
FORECAST = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["town"],
}
WAIT = {
    "type": "object",
    "properties": {"code": {"type": "string"}, "span": {"$ref": "#/$defs/Span"}},
    "$defs": {"Span": SPAN},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": text, "parameters": schema}}
    for name, text, schema in [("forecast", "Tells the weather", FORECAST), ("wait", "Waits", WAIT)]
]
CALLS = [
    ("forecast", {"days": 2, "town": "Tromsø, Norway"}),
    ("wait", {"code": "007", "span": {"hours": 3}}),
]
THOUGHT, REMARK = "A wet town.\nSo ask.", "Let me look."


class Family(NamedTuple):
    calls: str
    """`CALLS`, as the model writes them."""
    thought: str = "{}"
    """Around a thought, from where the prompt ends. With no markers, the model has none."""
    remark: str = "{}\n"
    answer: str = "{}"
    end: str = "<|im_end|>"
    """What ends a reply. No config here names it."""

    @property
    def thinks(self):
        return self.thought != "{}"

    def says(self, text):
        return (self.thought.format(THOUGHT) if self.thinks else "") + text


_OBJECTS = [json.dumps({"name": n, "arguments": a}, ensure_ascii=False) for n, a in CALLS]
_FIRST, _SECOND = (json.dumps(arguments, ensure_ascii=False) for _, arguments in CALLS)
_THINK, _OPENED = "<think>\n{}\n</think>\n\n", "{}\n</think>\n\n"
_HERMES = "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in _OBJECTS)
_XML = (
    "<tool_call>\n<function=forecast>\n<parameter=days>\n2\n</parameter>\n<parameter=town>\n"
    "Tromsø, Norway\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=wait>\n"
    '<parameter=code>\n007\n</parameter>\n<parameter=span>\n{"hours": 3}\n</parameter>\n'
    "</function>\n</tool_call>"
)
_GLM = (
    "<tool_call>forecast\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n<arg_key>town"
    "</arg_key>\n<arg_value>Tromsø, Norway</arg_value>\n</tool_call>\n<tool_call>wait\n<arg_key>"
    "code</arg_key>\n<arg_value>007</arg_value>\n<arg_key>span</arg_key>\n<arg_value>"
    '{"hours": 3}</arg_value>\n</tool_call>'
)
_GEMMA = (
    '<|tool_call>call:forecast{days:2,town:<|"|>Tromsø, Norway<|"|>}<tool_call|>'
    '<|tool_call>call:wait{code:<|"|>007<|"|>,span:{hours:3}}<tool_call|>'
)
_LFM = (
    "<|tool_call_start|>[forecast(days=2, town='Tromsø, Norway'), "
    "wait(code='007', span={\"hours\": 3})]<|tool_call_end|>"
)
_HARMONY = (
    f"<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{_FIRST}<|call|>"
    f"<|start|>assistant to=functions.wait<|channel|>commentary json<|message|>{_SECOND}<|call|>"
)
_LIST = f"[{', '.join(_OBJECTS)}]"
_MISTRAL = f"[TOOL_CALLS]forecast[ARGS]{_FIRST}[TOOL_CALLS]wait[ARGS]{_SECOND}"
_LLAMA = Family("; ".join(_OBJECTS).replace("arguments", "parameters"), end="<|eot_id|>")

FAMILIES = {
    "gemma3": Family(_HERMES, end="<end_of_turn>"),
    "gemma4": Family(_GEMMA, "<|channel>thought\n{}\n<channel|>", "{}", end="<turn|>"),
    "glm4_5": Family(_GLM, "\n<think>{}</think>\n", end="<|user|>"),
    "glm4_7_flash": Family(_GLM.replace("\n", ""), "{}</think>", "{}", end="<|user|>"),
    "gpt_oss": Family(
        _HARMONY,
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        "<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
        "<|channel|>final<|message|>{}",
        "<|return|>",
    ),
    "granite4": Family(_HERMES, end="<|end_of_text|>"),
    "lfm2": Family(_LFM, remark="{}"),
    "lfm2_5": Family(_LFM, "<think>{}</think>", "{}"),
    "llama3_1": _LLAMA._replace(remark="{}"),
    "llama3_2": _LLAMA._replace(remark="{}"),
    "ministral3": Family(_MISTRAL, "[THINK]{}[/THINK]", "{}"),
    "mistral_nemo": Family(f"[TOOL_CALLS]{_LIST}", remark="{}"),
    "mistral_small": Family(_MISTRAL.replace("[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"), remark="{}"),
    "phi4_mini": Family(f"<|tool_call|>{_LIST}<|/tool_call|>", remark="{}", end="<|end|>"),
    "qwen3": Family(_HERMES, _THINK),
    "qwen3_5": Family(_XML, _OPENED, "{}\n\n"),
    "qwen3_coder": Family(_XML, remark="{}\n\n"),
    "r1_distill_qwen": Family(_HERMES, _OPENED, end="<\uff5cend\u2581of\u2581sentence\uff5c>"),
    "smollm3": Family(_HERMES, _THINK),
}

_SPECIAL = r"<[|\uff5c][^<> ']+>|<[a-z_]+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]"
_ADDED = r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>"


def tags(source, name):
    """The special tokens of a family's tokenizer, and its other added tokens."""
    text = source + "".join(FAMILIES[name]) + "<|user|><|assistant|><|system|>"
    return sorted(set(re.findall(_SPECIAL, text))), sorted(set(re.findall(_ADDED, text)))


def scripted_engine(folder, template, special=(), added=(), **options):
    """One token a byte, besides those given."""
    size = {"vocab_size": 320, "max_position_embeddings": 16384}
    narrow = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    tiny_llama(folder, hidden_size=32, intermediate_size=32, **size, **narrow)
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(folder / "tokenizer.json"))
    engine = tenuto.Engine(folder, memory="64MiB", **options)
    engine.model.decoder = Puppet(engine.model)
    return engine


def say(engine, text, chat=None, content="Hi", **options):
    engine.model.decoder.direct(say=text)
    try:
        return (chat or engine.session()).send(
            content, **{"max_tokens": 600, "temperature": 0} | options
        )
    finally:
        engine.model.decoder.direct()


def calls_of(reply):
    functions = [call["function"] for call in reply.tool_calls]
    return [(each["name"], json.loads(each["arguments"])) for each in functions]
