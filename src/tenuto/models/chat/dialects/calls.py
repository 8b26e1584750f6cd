"""Finds the calls in a streamed answer."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tenuto.models.chat.dialects.description import OBJECT, Dialect, Pairs
from tenuto.models.chat.dialects.markers import MARK
from tenuto.models.chat.dialects.values import Scanner, dumps, json_object, whole_value
from tenuto.models.chat.schemas import Schema, is_any_string, listed_values, types_of, variants
from tenuto.models.text.detokenize import could_begin_at

_PARTS = {"$name": r"(?P<name>[\w.:/-]+)", "$id": r"[\w-]+", "$key": r"(?P<key>[^\n<>]+?)"}
_TYPES = {"{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null", '"': "string"}


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


class CallParser:
    """Holds an answer back from where a call may begin. What proves to be none is still text."""

    def __init__(
        self, dialect: Dialect, tools: list[dict[str, Any]], unmark: Callable[[str], str]
    ) -> None:
        self._syntax, self._framing, self._unmark = dialect.calls, dialect.thought.framing, unmark
        self._functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        self._marker = re.compile("|".join(map(re.escape, self._syntax.markers)))
        self._markers = sorted(self._syntax.markers)
        self._held: list[str] = []
        self._calling = False
        self.calls: list[Call] = []
        """Known after `flush`."""

    def push(self, text: str) -> str:
        """The text that is certainly no part of a call, nor the line breaks before one."""
        self._held.append(text)
        if self._calling:
            return ""
        text = "".join(self._held)
        if found := self._marker.search(text):
            self._calling, safe = True, found.start()
        else:
            safe = could_begin_at(text, self._markers)
        shown = text[:safe].rstrip("\n")
        self._held = [text[len(shown) :]]
        return shown

    def flush(self) -> str:
        held, text, at = "".join(self._held), "", 0
        quote = self._syntax.pairs.quote if self._syntax.pairs else ""
        fillers = list(filter(None, (self._syntax.between.strip(), *self._framing)))
        while marker := self._marker.search(held, at):
            scanner = Scanner(held, marker.start(), quote, self._unmark)
            try:
                self.calls += self._group(scanner)
            except (ValueError, RecursionError):
                text, at = text + held[at : marker.end()], marker.end()
                continue
            while any(map(scanner.take, fillers)):
                pass
            scanner.ended()
            text, at = text + held[at : marker.start()], scanner.at
        text += held[at:]
        return text.rstrip("\n") if self.calls else text

    def _group(self, scanner: Scanner) -> list[Call]:
        syntax = self._syntax
        scanner.expect(_pattern(syntax.before))
        calls = [self._call(scanner)]
        while syntax.before and scanner.take(syntax.between.strip()):
            calls.append(self._call(scanner))
        scanner.expect(_pattern(syntax.after[:1]))
        if not scanner.ended():
            scanner.expect(_pattern(syntax.closer + syntax.after[1:]))
        return calls

    def _call(self, scanner: Scanner) -> Call:
        opener, is_object, _ = self._syntax.heads[0].partition(OBJECT)
        name, arguments = self._object(scanner, opener) if is_object else self._headed(scanner)
        if name not in self._functions or not arguments.startswith("{"):
            raise ValueError("this is no call of a tool that was offered")
        arguments.encode()  # An escape may have spelt half a character.
        return Call(name, arguments)

    def _object(self, scanner: Scanner, opener: str) -> Call:
        scanner.expect(_pattern(opener + "{"))
        members = scanner.members("}")
        arguments = members.pop("arguments", None) or members.pop("parameters", "null")
        if members.keys() - {"id", "type"} != {"name"}:
            raise ValueError("this object is not a call")
        if arguments.startswith('"'):
            arguments = whole_value(json.loads(arguments).strip() or "null")
        return Call(str(json.loads(members["name"])), "{}" if arguments == "null" else arguments)

    def _headed(self, scanner: Scanner) -> Call:
        syntax, pairs = self._syntax, self._syntax.pairs
        # What a head has before its marker has gone as framing.
        heads = (head[max(head.find(syntax.markers[0]), 0) :] for head in syntax.heads)
        if not (head := next(filter(None, map(scanner.match, map(_pattern, heads))), None)):
            raise ValueError("this is not how a call begins")
        if pairs is None:
            return Call(head["name"], scanner.value())
        if pairs.quote:
            return Call(head["name"], json_object(scanner.members(syntax.tail)))
        schema = Schema(self._functions.get(head["name"], {}).get("parameters", {}))
        members = {}
        while not scanner.take(syntax.tail):
            key = self._unmark(scanner.expect(_pattern(pairs.key.rstrip()))["key"])
            members[key] = _typed(self._bare(scanner, pairs), schema.of_property(key))
        return Call(head["name"], json_object(members))

    def _bare(self, scanner: Scanner, pairs: Pairs) -> str:
        """A value may spell its own end, so that counts only before a key or the call's end."""
        follows = "|".join(map(re.escape, (pairs.key.partition("$key")[0], self._syntax.tail)))
        pattern = re.compile(rf"{re.escape(pairs.end.strip())}(?=\s*(?:{follows}))")
        if not (end := pattern.search(scanner.text, scanner.at)):
            raise ValueError("the value has no end")
        text, scanner.at = self._unmark(scanner.text[scanner.at : end.start()]), end.end()
        return text.removeprefix("\n").removesuffix("\n") if pairs.key.endswith("\n") else text


def _typed(text: str, schema: Schema) -> str:
    """A value with no quotes is a string, unless it reads as something that its schema takes."""
    kinds = variants(schema)
    if any(text in (listed_values(kind) or ()) for kind in kinds):
        return dumps(text)
    with suppress(ValueError, RecursionError):
        value = whole_value(text)
        found, allowed = _TYPES.get(value[0], "number"), set().union(*map(types_of, kinds))
        # A grammar puts quotes round a string that has a pattern, a format or a length.
        if found in allowed and not (found == "string" and any(map(is_any_string, kinds))):
            return value
    return dumps(text)


@lru_cache(maxsize=256)
def _pattern(literal: str) -> re.Pattern[str]:
    """White space may be absent where the literal has some, and present beside its tags."""
    parts = re.findall(rf"\$(?:name|id|key)|<[^<>\s$]+>|{MARK}|\w+|\S", literal)
    return re.compile(r"\s*".join(_PARTS.get(part) or re.escape(part) for part in parts))
