"""Writes the grammar of a reply in a dialect, in llguidance's form of Lark."""

import json
import re
from collections.abc import Collection
from typing import Any

from tenuto.errors import InvalidInput
from tenuto.models.chat.dialects.description import Pairs, Stage
from tenuto.models.chat.dialects.markers import MARK, Marks
from tenuto.models.chat.dialects.values import dumps
from tenuto.models.chat.schemas import (
    Json,
    Schema,
    enforceable,
    is_any_string,
    listed_values,
    types_of,
    variants,
)

MAX_CHARACTERS = 4 * 2**20

# With free whitespace, a small model can pad its JSON until it runs out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_REMARKS = {"type", "title", "description", "default", "examples", "deprecated", "$defs"}
_CHOICES = {"$ref", "anyOf", "oneOf"}
_TERMINALS = [
    r"TEXT: /(?s:.*)/",
    r"ID: /[A-Za-z0-9]{9}/",
    r"KEY: /[A-Za-z_][A-Za-z0-9_]*/",
    r"PYTHON_STRING: /'([^'\\\n]|\\['\\nt])*'/",
]


class Rules:
    """Each method gives an expression, and adds the rules that it needs to `lark`'s result."""

    def __init__(self, marks: Marks, end_tokens: Collection[int], stage: Stage) -> None:
        self._thought, self._syntax = marks.dialect
        self._stage = stage
        if stage is Stage.ANSWER:
            self._thought = self._thought._replace(answer="")
        self._tokens = marks.tokens
        self._ends = {mark for mark, token in marks.tokens.items() if token in end_tokens}
        self._rules: list[str] = []
        self._functions: dict[str, str] = {}
        self._values: dict[int, tuple[str, Any]] = {}
        """Each rule's name by the `id` of its schema, which is held so that no other gets it."""
        self._size = 0

    def lark(self, *answers: str) -> str:
        """A grammar for the rest of a thought, and then for one of `answers`."""
        thought, stage, start = self._thought, self._stage, f"({' | '.join(answers)})"
        breaks = "" if thought.framing else r'"\n"{0,2}'
        drafted = [mark for mark in self._tokens if mark not in {thought.close, *self._ends}]
        rest = f"{self._until(thought.close, drafted)} {self._literal(thought.resume)} {breaks}"
        if stage is Stage.THOUGHT:
            start = f"{rest} {start}"
        elif stage is Stage.AFTER_THOUGHT:
            start = f"{breaks} {start}"
        elif stage is Stage.OPENING:
            start = f"({self._opener(thought.open)} {rest})? {start}"
        return "\n".join([f"start: {start}", *self._rules, *_TERMINALS])

    def formatted(self, schema: Json) -> str:
        value = self._json(Schema(enforceable(schema, strict=True)), strict=True)
        return f"{self._literal(self._thought.answer)} {value}"

    def calls(self, functions: list[Json], *, several: bool, after: str = "") -> str:
        """From the beginning of the first call, or from `after` that much of it."""
        syntax = self._syntax
        # A token that ends the turn ends the grammar, and so has no place inside it.
        last = syntax.closer in self._ends
        closer = self._literal("" if last else syntax.closer)
        heads = [head for head in syntax.heads if syntax.markers[0] in syntax.before + head]

        def call(heads: list[str]) -> str:
            options = (
                f"{self._head(head, function['name'])} {self._arguments(function)}"
                for function in functions
                for head in heads
            )
            return f"{self._rule(' | '.join(options))} {self._literal(syntax.tail)} {closer}"

        first = call([(syntax.before + head).removeprefix(after) for head in heads])
        more = f"({self._literal(syntax.between)} {call(heads)})*" if several and not last else ""
        return f"{first} {more} {self._literal(syntax.after)}"

    def text_or_calls(self, functions: list[Json], *, several: bool) -> str:
        thought, marker = self._thought, self._syntax.markers[0]
        if not thought.framing:
            calls = self.calls(functions, several=several, after=marker)
            return f"TEXT | {self._until(marker)} {calls}"
        before, _, after = thought.remark.partition("$text")
        remark = f"{self._literal(before)} {self._until(after)}"
        calls = self.calls(functions, several=several)
        return f"{self._literal(thought.answer)} TEXT | ({remark})? {calls}"

    def _head(self, head: str, name: str) -> str:
        return " ID ".join(self._literal(part.replace("$name", name)) for part in head.split("$id"))

    def _arguments(self, function: Json) -> str:
        if function["name"] not in self._functions:
            strict, pairs = bool(function.get("strict")), self._syntax.pairs
            schema = {"type": "object"} | function.get("parameters", {"properties": {}})
            if "properties" in schema and not schema.keys() & {"allOf", *_CHOICES}:
                schema.setdefault("additionalProperties", False)
            whole = Schema(enforceable(schema, strict=strict))
            rule = self._any_members(whole, pairs, strict) if pairs else self._json(whole, strict)
            self._functions[function["name"]] = rule
        return self._functions[function["name"]]

    def _any_members(self, schema: Schema, pairs: Pairs, strict: bool) -> str:
        kinds = variants(schema)
        if strict and not (_is_only_variants(schema) and all(map(_is_record, kinds))):
            raise InvalidInput(
                "this model writes arguments one by one, so a strict tool's parameters can have "
                "only properties, required and additionalProperties; or leave strict out"
            )
        members = (self._members(schema.at(kind), pairs, strict) for kind in kinds)
        return self._rule(" | ".join(members))

    def _members(self, schema: Schema, pairs: Pairs, strict: bool) -> str:
        """In the schema's order, each once. `first` is what may come with no separator before."""
        kind, separator = schema.part, self._literal(pairs.separator)
        other, required = kind.get("additionalProperties", True), kind.get("required", [])
        properties = kind.get("properties", {})
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise InvalidInput(
                "in a tool's parameters, properties is an object and required a list"
            )
        properties = properties | {str(k): other for k in required if str(k) not in properties}
        first = later = '""'
        if other is not False and not properties:
            key = " KEY ".join(map(self._literal, pairs.key.split("$key")))
            pair = f"{key} {self._value(schema.at(other), pairs, strict)}"
            first = f"({pair} ({separator} {pair})*)?"
        for name in reversed(sorted(properties, key=str.lower) if pairs.nests else properties):
            key = self._literal(pairs.key.replace("$key", name))
            rest = self._rule(
                f"{key} {self._value(schema.at(properties[name]), pairs, strict)} {later}"
            )
            needed = name in required
            first = rest if needed else self._rule(f"{rest} | {first}")
            later = self._rule(f"{separator} {rest}" + ("" if needed else f" | {later}"))
        return first

    def _value(self, schema: Schema, pairs: Pairs, strict: bool) -> str:
        """With its `end`. Where the dialect's own spelling cannot be held to it, it is JSON."""
        if id(schema.part) in self._values:  # A schema may refer to itself.
            return self._values[id(schema.part)][0]
        name, kinds = f"value_{len(self._values)}", variants(schema)
        self._values[id(schema.part)] = name, schema.part
        if not _is_only_variants(schema):
            body = f"{self._json(schema, strict)} {self._literal(pairs.end)}"
        elif not pairs.quote and any(map(is_any_string, kinds)):
            body = self._until(pairs.end.lstrip())
        else:
            options = (self._spelt(schema.at(kind), pairs, strict) for kind in kinds)
            body = f"({' | '.join(options)}) {self._literal(pairs.end)}"
        self._add(f"{name}: {body}")
        return name

    def _spelt(self, schema: Schema, pairs: Pairs, strict: bool) -> str:
        kind, types = schema.part, types_of(schema.part)
        values = listed_values(kind)
        if values is None and types <= {"boolean", "null"}:
            values = [True, False] if "boolean" in types else []
            if "null" in types:
                values.append(None)
        if values:
            spellings = {pairs.spell(value) for value in values}
            spellings |= {dumps(v) for v in values if pairs.quote}
            return " | ".join(self._literal(each) or '""' for each in sorted(spellings))
        if pairs.nests and types == {"object"} and "properties" in kind and _is_record(kind):
            return f'"{{" {self._members(schema, pairs, strict)} "}}"'
        if pairs.nests and types == {"array"} and kind.keys() - _REMARKS == {"items"}:
            item = self._value(schema.at(kind["items"]), pairs, strict)
            return f'"[" ({item} ("," {item})*)? "]"'
        as_json = self._json(schema, strict)
        if not is_any_string(kind):
            return as_json
        if pairs.quote == "'":
            return f"PYTHON_STRING | {as_json}"
        return f"{self._literal(pairs.quote)} {self._until(pairs.quote)} | {as_json}"

    def _json(self, schema: Schema, strict: bool) -> str:
        """If not `strict`, keywords that llguidance cannot enforce are let through."""
        part = schema.part if isinstance(schema.part, dict) else {"allOf": [schema.part]}
        if schema.whole and "$defs" in schema.whole and '"$ref"' in json.dumps(part):
            part = part | {"$defs": schema.whole["$defs"]}
        settings = _SPACING | {"lenient": not strict, "coerce_one_of": not strict}
        return self._rule(f"%json {json.dumps(part | {'x-guidance': settings})}")

    def _opener(self, text: str) -> str:
        """It must end its lexeme, or free text would carry on past it."""
        if re.match(MARK, text):
            return rf'"\n"? {self._literal(text)}'
        return self._rule(rf'"\n"? {json.dumps(text)}', "[lazy]")

    def _until(self, end: str, marks: Collection[str] = ()) -> str:
        """Any text, with any of `marks` in it, and then `end`."""
        head, *_ = re.split(MARK, end)
        if head:
            lazy = self._rule(f"TEXT {json.dumps(head)}", "[lazy]")
            return f"{lazy} {self._literal(end.removeprefix(head))}"
        others = f"(({' | '.join(map(self._literal, marks))}) TEXT)*" if marks else ""
        return f"TEXT {others} {self._literal(end)}"

    def _literal(self, text: str) -> str:
        """Cut where JSON is cut: the longest lexeme wins, and would shut out an answer in JSON."""
        parts = re.findall(rf'{MARK}|"[\w.:/-]*"|[,:] |\w+|.', text, re.DOTALL)
        tokens = self._tokens
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else dumps(part) for part in parts)

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._add(f"{name}{options}: {body}")
        return name

    def _add(self, rule: str) -> None:
        self._size += len(rule)
        if self._size > MAX_CHARACTERS:
            raise InvalidInput(
                "the schemas in response_format or tools are too large; shorten them"
            )
        self._rules.append(rule)


def _is_record(kind: Json) -> bool:
    return kind.keys() <= _REMARKS | {"properties", "required", "additionalProperties"}


def _is_only_variants(schema: Schema) -> bool:
    """Whether a value that fits one of its `variants` fits it."""
    if not isinstance(part := schema.part, dict):
        return False
    if part.keys() <= _REMARKS | _CHOICES:
        return not any("allOf" in kind for kind in variants(schema))
    return part.keys().isdisjoint({"allOf", *_CHOICES})
