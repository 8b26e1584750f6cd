"""JSON schemas: what a value may be, and a form of them that llguidance can safely enforce."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple
from urllib.parse import unquote

from tenuto.errors import InvalidInput

Json = dict[str, Any]

MAX_DEPTH = 128
"""llguidance recurses for each level, references included, and has only the thread's stack."""
MAX_PARTS = 10_000
MAX_PROPERTIES = 500

_ONE = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains", "not"}
_ONE |= {"if", "then", "else", "unevaluatedItems", "unevaluatedProperties"}
_MANY = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "dependentSchemas"}
# No grammar can hold items to be unique.
_DROPPED = {"$defs", "definitions", "$id", "id", "$anchor", "$schema", "uniqueItems"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uri"}
_FORMATS |= {"uuid"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-VERSION[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|\\[1-9bBk]")
_TYPES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


class Schema(NamedTuple):
    """A part of a schema, with the whole that its references point into."""

    part: Any
    whole: Any = None

    def at(self, part: Any) -> "Schema":
        return Schema(part, self.part if self.whole is None else self.whole)

    def of_property(self, key: str) -> "Schema":
        found = []
        for kind in variants(self):
            named = kind.get("properties")
            if isinstance(named, dict) and key in named:
                found.append(named[key])
            elif isinstance(other := kind.get("additionalProperties"), dict):
                found.append(other)
        return self.at({"anyOf": found} if found else {})


def variants(schema: Schema) -> list[Json]:
    """The schemas of which a value fits one, with references followed. Any input will do."""
    found: list[Json] = []
    seen, waiting = set(), [schema.part]
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        choices = part.get("anyOf") or part.get("oneOf")
        if isinstance(every := part.get("allOf"), list) and len(every) == 1:
            choices = every  # As pydantic 1 writes a reference that has a description.
        if "$ref" in part:
            waiting.append(target(schema.at(None).whole, part["$ref"]))
        elif isinstance(choices, list) and not part.keys() & {"type", "properties"}:
            waiting += reversed(choices)
        else:
            found.append(part)
    return found or [{}]


def listed_values(kind: Json) -> list[Any] | None:
    values = [kind["const"]] if "const" in kind else kind.get("enum")
    return values if isinstance(values, list) else None


def types_of(kind: Json) -> set[str]:
    """An integer counts as a number."""
    if (values := listed_values(kind)) is not None:
        return {_TYPES.get(type(value), "number") for value in values}
    declared = kind.get("type", [*_TYPES.values(), "number"])
    names = declared if isinstance(declared, list) else [declared]
    types = {str(name).replace("integer", "number") for name in names}
    return types | {"null"} if kind.get("nullable") else types


def is_any_string(kind: Json) -> bool:
    limited = kind.keys() & {"enum", "const", "pattern", "minLength", "maxLength", *_MANY}
    return "string" in types_of(kind) and not limited and str(kind.get("format")) not in _FORMATS


def enforceable(schema: Json, *, strict: bool) -> Json:
    """The same schema in keywords that llguidance has, with every reference into its `$defs`."""
    return _Rewriter(schema, strict).rewritten()


class _Rewriter:
    def __init__(self, whole: Json, strict: bool) -> None:
        self._whole, self._strict = whole, strict
        self._numbers: dict[str, int] = {}
        self._sources: list[Any] = [whole]
        self._references: list[set[int]] = []
        self._depths: list[int] = []
        """These three have an entry for the whole, and then one for each part referred to."""
        self._parts = 0

    def rewritten(self) -> Json:
        done = []
        for source in self._sources:  # It grows meanwhile.
            self._references.append(set())
            self._depths.append(0)
            done.append(self._rewrite(source, 1))
        _require(self._deepest() <= MAX_DEPTH, f"nests past {MAX_DEPTH} levels, with its $refs")
        definitions = {str(number): each for number, each in enumerate(done) if number}
        return done[0] | {"$defs": definitions} if definitions else dict(done[0])

    def _deepest(self) -> int:
        """A path may pass once through each definition that leads to a cycle."""
        sorter, heights = TopologicalSorter(dict(enumerate(self._references))), dict[int, int]()
        with suppress(CycleError):
            sorter.prepare()
        while ready := sorter.get_ready():
            for number in ready:
                below = max((heights[each] for each in self._references[number]), default=0)
                heights[number] = self._depths[number] + below
            sorter.done(*ready)
        cyclic = (depth for number, depth in enumerate(self._depths) if number not in heights)
        return sum(cyclic) + max(heights.values(), default=0)

    def _rewrite(self, part: Any, depth: int) -> Any:
        self._count(depth)
        if not isinstance(part, dict):
            return part
        listed = listed_values(part) or ()
        self._count_data([each for each in listed if isinstance(each, dict | list)], depth)
        done: Json = {}
        for key, value in self._translated(part).items():
            if key in ("properties", "required") and isinstance(value, dict | list):
                _require(len(value) <= MAX_PROPERTIES, f"has over {MAX_PROPERTIES} {key} at once")
            if key == "$ref":
                done[key] = self._reference(value)
            elif key in _MANY and isinstance(value, list):
                done[key] = [self._rewrite(each, depth + 1) for each in value]
            elif key in _NAMED and isinstance(value, dict):
                done[key] = {name: self._rewrite(each, depth + 1) for name, each in value.items()}
            elif key not in _DROPPED:
                done[key] = self._rewrite(value, depth + 1) if key in _ONE else value
        return done

    def _count(self, depth: int) -> None:
        self._parts += 1
        self._depths[-1] = max(self._depths[-1], depth)
        _require(depth <= MAX_DEPTH, f"nests past {MAX_DEPTH} levels")
        _require(self._parts <= MAX_PARTS, f"has over {MAX_PARTS} parts")

    def _count_data(self, values: Iterable[Any], depth: int) -> None:
        """llguidance makes a schema of each part of a constant."""
        for value in values:
            self._count(depth)
            if isinstance(value, dict | list):
                self._count_data(value.values() if isinstance(value, dict) else value, depth + 1)

    def _reference(self, reference: object) -> str:
        if (name := str(reference)) not in self._numbers:
            found = target(self._whole, reference)
            _require(found is not None, f"has no part for the $ref {name!r:.100}")
            self._numbers[name] = len(self._sources)
            self._sources.append(found)
        self._references[-1].add(self._numbers[name])
        return f"#/$defs/{self._numbers[name]}"

    def _translated(self, part: Json) -> Json:
        part = dict(part)
        # A format that JSON Schema's validators do not know is only a remark.
        if (format := str(part.get("format"))) not in _FORMATS:
            part.pop("format", None)
        if re.fullmatch("uuid[1-8]", format):
            part.setdefault("pattern", _UUID.replace("VERSION", format[-1]))
        # zod repeats a format as a pattern, which often looks ahead.
        may_go = "format" in part or not self._strict
        if may_go and _NOT_REGULAR.search(str(part.get("pattern"))):
            del part["pattern"]
        if "propertyNames" in part and not part.keys() & {"properties", "patternProperties"}:
            names = variants(Schema(part.pop("propertyNames"), self._whole))
            part |= self._named(names, part.get("additionalProperties", True))
        return part

    def _named(self, names: list[Json], value: Any) -> Json:
        """`propertyNames`, as the properties that it allows."""
        if any(map(is_any_string, names)):
            return {}
        listed = [name for kind in names for name in listed_values(kind) or ()]
        patterns = [_name_pattern(kind) for kind in names if listed_values(kind) is None]
        if None in patterns or len(listed) > MAX_PROPERTIES:
            return {"propertyNames": {"anyOf": names}}
        return {
            "properties": dict.fromkeys(map(str, listed), value),
            "patternProperties": dict.fromkeys(patterns, value),
            "additionalProperties": False,
        }


def _name_pattern(kind: Json) -> str | None:
    limits = kind.keys() & {"pattern", "minLength", "maxLength", "format"}
    if limits == {"pattern"}:
        return str(kind["pattern"])
    if limits <= {"minLength", "maxLength"}:
        return f"^.{{{kind.get('minLength', 0)},{kind.get('maxLength', '')}}}$"
    if limits == {"format"} and kind["format"] == "uuid":
        return _UUID.replace("VERSION", "[1-8]")
    return None


def target(whole: Any, reference: object) -> Any:
    """None if the schema has no such part. Nothing is ever fetched."""
    base, _, pointer = unquote(str(reference)).partition("#")
    if base or pointer[:1] not in ("", "/"):
        key, name = ("$id", base) if base else ("$anchor", pointer)
        whole = next((part for part in _parts(whole) if part.get(key) == name), None)
    try:
        for step in pointer.split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            whole = whole[int(step) if isinstance(whole, list) else step]
    except (LookupError, TypeError, ValueError):
        return None
    return whole


def _parts(whole: Json) -> Iterator[Json]:
    yield whole
    for key in ("$defs", "definitions"):
        if isinstance(named := whole.get(key), dict):
            yield from (part for part in named.values() if isinstance(part, dict))


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise InvalidInput(f"the schema in response_format or tools {otherwise}; simplify it")
