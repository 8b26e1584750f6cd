"""Rearranges messages so that a template with quirks shows them all. Each step is one pass."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import groupby

from tenuto.models.chat.messages import Message, Part, opening, parts_of
from tenuto.models.chat.template.quirks import Quirks

FILLER = " "
"""What a message says that is there only because the template insists on one."""


def in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Most templates show no ids, and so pair each result with a call by its place."""
    ordered: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            ordered += _answers(ordered[-1].get("tool_calls", []) if ordered else [], list(run))
        else:
            ordered += run
    return ordered


def _answers(calls: list[Message], results: list[Message]) -> list[Message]:
    places: dict[str, deque[int]] = defaultdict(deque)
    for index, call in enumerate(calls):
        places[call["id"]].append(index)
    placed, unknown = {}, []
    for result in results:
        if free := places.get(result.get("tool_call_id", "")):
            placed[free.popleft()] = result
        else:
            unknown.append(result)
    unanswered = [index for index in range(len(calls)) if index not in placed]
    placed |= zip(unanswered, unknown, strict=False)
    answers = [
        placed.get(index, {"role": "tool", "content": ""}) | {"tool_call_id": call["id"]}
        for index, call in enumerate(calls[: max(placed, default=-1) + 1])
    ]
    # Some templates drop a result that answers no call, and others refuse it.
    extra = unknown[len(unanswered) :]
    return [*answers, as_user(extra)] if extra else answers


def as_user(results: list[Message]) -> Message:
    pieces: list[str | Message] = []
    for result in results:
        pieces += ["\n" if pieces else "", "<tool_response>\n", result, "\n</tool_response>"]
    return {"role": "user", "content": _concatenated(pieces)}


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """Each call in a message of its own, followed by its result."""
    waiting: deque[Message] = deque()
    for message in messages:
        if message["role"] == "tool":
            yield message
            if waiting:
                yield waiting.popleft()
            continue
        yield from waiting
        calls = message.get("tool_calls", [])
        yield message | {"tool_calls": calls[:1]} if calls else message
        waiting = deque({"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:])
    yield from waiting


def fitted(messages: list[Message], quirks: Quirks) -> list[Message]:
    system = opening(messages)
    rest = messages[len(system) :]
    if quirks.one_system and len(system) > 1:
        system = [merged(system)]
    if quirks.no_later_system:
        rest = [each | {"role": "user"} if each["role"] == "system" else each for each in rest]
    if quirks.no_empty_reply:
        rest = [each | {"content": FILLER} if _is_empty_reply(each) else each for each in rest]

    lacks_user = not any(map(_is_question, rest))
    begins_wrong = not rest or rest[0]["role"] != "user"
    folds = quirks.no_system or (quirks.system_needs_user_last and not _ends_with_user(rest))
    needs_user = quirks.needs_user or (folds and system)
    if (quirks.user_first and begins_wrong) or (needs_user and lacks_user):
        rest.insert(0, {"role": "user", "content": FILLER})
    if quirks.alternates:
        rest = list(_alternating(rest))
    if folds and system:
        # A template that needs the user last puts the system's text into that last message.
        users = [index for index, each in enumerate(rest) if each["role"] == "user"]
        at = users[0 if quirks.no_system else -1]
        system, rest[at] = [], merged([*system, rest[at]])
    if quirks.one_call:
        rest = list(_one_call_each(rest))
    if quirks.repeats_tools:
        rest = [each | {"index": index} for index, each in enumerate(rest)]
    return system + rest


def _is_question(message: Message) -> bool:
    return message["role"] == "user" and not str(message["content"]).startswith("<tool_response>")


def _is_empty_reply(message: Message) -> bool:
    return message["role"] == "assistant" and not (message["content"] or "tool_calls" in message)


def _ends_with_user(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "user"


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """Templates that insist on this do not count calls and results."""
    before = None
    for role, run in groupby(messages, lambda message: message["role"]):
        if role not in ("user", "assistant"):
            yield from run
            continue
        message = merged(list(run))
        if "tool_calls" not in message:
            if role == before:
                yield {"role": "user" if role == "assistant" else "assistant", "content": FILLER}
            before = role
        yield message


def merged(messages: list[Message]) -> Message:
    """As paragraphs of one message, in the last one's role."""
    if len(messages) == 1:
        return messages[0]
    pieces = [piece for each in messages if each["content"] for piece in ("\n\n", each)]
    whole = messages[-1] | {"content": _concatenated(pieces[1:]) or FILLER}
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    return whole


def _concatenated(pieces: list[str | Message]) -> str | list[Part]:
    """Texts and the contents of messages, as one content."""
    parts = [
        part
        for piece in pieces
        for part in parts_of({"content": piece} if isinstance(piece, str) else piece)
    ]
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts
