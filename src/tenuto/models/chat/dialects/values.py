"""Reads values as models write them, in JSON, Python or Gemma's notation, and gives JSON text.

Text keeps a number's digits, where a float would round them.
"""

import json
import re
from collections.abc import Callable

_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_CONSTANT = re.compile("[Tt]rue|[Ff]alse|null|None")
_BARE_KEY = re.compile(r"[^:=,{}()\[\]\n\"']+")
_ASSIGN = re.compile("[:=]")
_DOUBLE_QUOTED = re.compile(r'"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
# LFM2.5's template leaves an apostrophe unescaped, and so teaches its model to.
_SINGLE_QUOTED = re.compile(r"'((?:[^'\\]++|\\.|'(?!\s*(?:[,:)\]}]|$)))*+)'", re.DOTALL)
_ESCAPE = re.compile(r'(\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})|\\\'|["\\]')
_AS_IN_JSON = {"\\'": "'", '"': '\\"', "\\": "\\\\"}


class Scanner:
    """A place in a text. What does not fit there raises ValueError."""

    def __init__(self, text: str, at: int, quote: str, unmark: Callable[[str], str]) -> None:
        self.text, self.at = text, at
        self._quote, self._unmark = quote, unmark

    def ended(self) -> bool:
        self._skip_space()
        return self.at == len(self.text)

    def take(self, literal: str) -> bool:
        self._skip_space()
        found = self.text.startswith(literal, self.at)
        self.at += len(literal) if found else 0
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._skip_space()
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise ValueError(f"expected {pattern.pattern!r} at character {self.at}")

    def value(self) -> str:
        if (string := self._string()) is not None:
            return dumps(string)
        if self.take("{"):
            return json_object(self.members("}"))
        if self.take("["):
            items = []
            while not self.take("]"):
                items.append(self.value())
                self._end_item("]")
            return f"[{', '.join(items)}]"
        if constant := self.match(_CONSTANT):
            return constant[0].replace("None", "null").lower()
        return self.expect(_NUMBER)[0]

    def members(self, close: str) -> dict[str, str]:
        """Keys and values, up to and with `close`."""
        members = {}
        while not self.take(close):
            if (key := self._string()) is None:
                key = self._unmark(self.expect(_BARE_KEY)[0]).strip()
            self.expect(_ASSIGN)
            members[key] = self.value()
            self._end_item(close)
        return members

    def _end_item(self, close: str) -> None:
        if not (self.take(",") or self.text.startswith(close, self.at)):
            raise ValueError(f"expected a comma or {close} at character {self.at}")

    def _string(self) -> str | None:
        if quoted := self.match(_DOUBLE_QUOTED) or self.match(_SINGLE_QUOTED):
            body = _ESCAPE.sub(lambda m: m[1] or _AS_IN_JSON[m[0]], self._unmark(quoted[1]))
            return str(json.loads(f'"{body}"', strict=False))
        if self._quote and self.take(self._quote):
            start, end = self.at, self.text.index(self._quote, self.at)
            self.at = end + len(self._quote)
            return self._unmark(self.text[start:end])
        return None

    def _skip_space(self) -> None:
        space = _SPACE.match(self.text, self.at)
        self.at = space.end() if space else self.at


def whole_value(text: str) -> str:
    scanner = Scanner(text, 0, "", str)
    value = scanner.value()
    if not scanner.ended():
        raise ValueError(f"more follows the value at character {scanner.at}")
    return value


def dumps(value: object) -> str:
    """JSON as models write it, with no escapes for what is outside ASCII."""
    return json.dumps(value, ensure_ascii=False)


def json_object(members: dict[str, str]) -> str:
    return "{" + ", ".join(f"{dumps(key)}: {value}" for key, value in members.items()) + "}"
