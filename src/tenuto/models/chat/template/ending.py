"""What ends a reply. A tuned model's config often lacks the token that its template has there."""

from collections.abc import Collection
from typing import NamedTuple

from tenuto.models.chat.template.quirks import Probe
from tenuto.models.chat.tokenizer import ChatTokenizer


class Ending(NamedTuple):
    tokens: frozenset[int]
    texts: tuple[str, ...]
    texts_with_tools: tuple[str, ...]


def find_ending(
    tokenizer: ChatTokenizer, probe: Probe, control_tokens: Collection[str], handover: str
) -> Ending:
    """With no token of its own, a reply ends where the template begins the user's next message."""
    tokens, texts = set(tokenizer.end_tokens), tuple[str, ...]()
    last, between = probe.after_reply()
    first = tokenizer.encode(last.strip() or between.strip())[:1]
    if first and tokenizer.spelling(first[0]) in control_tokens:
        tokens.update(first)
    elif between.strip():
        texts = (between.rstrip(),)
    if handover in tokenizer.added_tokens:
        tokens.add(tokenizer.added_tokens[handover])
    elif handover:
        return Ending(frozenset(tokens), texts, (*texts, handover))
    return Ending(frozenset(tokens), texts, texts)
