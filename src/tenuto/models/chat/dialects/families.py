"""The dialects that we know. A family is added here, and nowhere else."""

from tenuto.models.chat.dialects.description import CallSyntax, Dialect, Pairs, Thought

THINK = Thought("<think>", "</think>", empty="<think>\n\n</think>\n\n")
MISTRAL_THINK = Thought("[THINK]", "[/THINK]", empty="[THINK][/THINK]")
GEMMA_CHANNEL = Thought("<|channel>thought", "<channel|>", empty="<|channel>thought\n<channel|>")
HARMONY_CHANNELS = Thought(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    empty="<|channel|>analysis<|message|><|end|><|start|>assistant",
    framing=(
        "<|start|>assistant",
        *(f"<|channel|>{channel}" for channel in ("analysis", "commentary", "final")),
        "<|constrain|>json",
        "<|constrain|>JSON",
        "<|message|>",
    ),
    resume="<|start|>assistant",
    answer="<|channel|>final<|message|>",
    remark="<|channel|>commentary<|message|>$text<|end|><|start|>assistant",
    least_effort="low",
)
THOUGHTS = (HARMONY_CHANNELS, GEMMA_CHANNEL, MISTRAL_THINK, THINK)

_NAMED = '{"name": "$name", "arguments": '

HERMES = CallSyntax(
    markers=("<tool_call>",),
    heads=(f"<tool_call>\n{_NAMED}",),
    tail="}",
    closer="\n</tool_call>",
    between="\n",
)
"""Also Qwen3's and Granite's, and what we teach a model whose template has no tools."""
QWEN_XML = CallSyntax(
    markers=("<tool_call>", "<function="),
    heads=("<tool_call>\n<function=$name>\n", "<function=$name>\n"),
    pairs=Pairs("<parameter=$key>\n", end="\n</parameter>\n"),
    tail="</function>",
    closer="\n</tool_call>",
    between="\n",
)
GLM_4_5 = CallSyntax(
    markers=("<tool_call>",),
    heads=("<tool_call>$name\n",),
    pairs=Pairs("<arg_key>$key</arg_key>\n<arg_value>", end="</arg_value>\n"),
    tail="</tool_call>",
    between="\n",
    handover="<|observation|>",
)
GLM_4_7 = GLM_4_5._replace(
    heads=("<tool_call>$name",),
    pairs=Pairs("<arg_key>$key</arg_key><arg_value>", end="</arg_value>"),
    between="",
)
GEMMA = CallSyntax(
    markers=("<|tool_call>",),
    heads=("<|tool_call>call:$name{",),
    pairs=Pairs("$key:", separator=",", quote='<|"|>', nests=True),
    tail="}",
    closer="<tool_call|>",
    handover="<|tool_response>",
)
HARMONY = CallSyntax(
    markers=("to=functions.",),
    heads=(
        " to=functions.$name<|channel|>commentary json<|message|>",
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>",
        " to=functions.$name<|channel|>commentary<|message|>",
        " to=functions.$name<|channel|>analysis<|message|>",
        " to=functions.$name<|channel|>analysis code<|message|>",
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.$name json<|message|>",
        "<|channel|>commentary to=functions.$name<|message|>",
        "<|channel|>analysis to=functions.$name code<|message|>",
    ),
    closer="<|call|>",
    between="<|start|>assistant",
    handover="<|start|>functions.",
)
MISTRAL = CallSyntax(
    markers=("[TOOL_CALLS]",),
    heads=("[TOOL_CALLS]$name[ARGS]", "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]"),
)
MISTRAL_LIST = CallSyntax(
    markers=("[TOOL_CALLS]",),
    before="[TOOL_CALLS][",
    heads=(_NAMED,),
    tail="}",
    between=", ",
    after="]",
)
LFM = CallSyntax(
    markers=("<|tool_call_start|>",),
    before="<|tool_call_start|>[",
    heads=("$name(",),
    pairs=Pairs("$key=", separator=", ", quote="'"),
    tail=")",
    between=", ",
    after="]<|tool_call_end|>",
)
PHI = MISTRAL_LIST._replace(
    markers=("<|tool_call|>",),
    before="<|tool_call|>[",
    after="]<|/tool_call|>",
    handover="<|tool_response|>",
)
LLAMA = CallSyntax(
    markers=tuple(
        f'{{{indent}"{key}"'
        for indent in ("", "\n  ", "\n    ")
        for key in ("name", "parameters", "arguments", "type")
    ),
    heads=('{"name": "$name", "parameters": ',),
    tail="}",
    between="; ",
    handover="<|eom_id|>",
)
CALLS = (HERMES, QWEN_XML, GLM_4_5, GLM_4_7, GEMMA, HARMONY, MISTRAL, MISTRAL_LIST, LFM, LLAMA)
"""In the order in which a template's own way of writing a call is compared with them."""

CALLS_IN_CONTENT = {"List of tools: ": LFM, "<|/tool|>": PHI}
"""Templates that list tools, known by this text, but leave it to their caller to write calls."""


def dialect_of(template: str, calls: CallSyntax | None) -> Dialect:
    """`calls` is how the template writes them, if it does."""
    thought = next((each for each in THOUGHTS if each.open in template), THINK)
    in_content = (syntax for text, syntax in CALLS_IN_CONTENT.items() if text in template)
    return Dialect(thought, calls or next(in_content, HERMES))
