"""The identity of a model that does not state its own: digests of its code and its weights."""

import ast
import dataclasses
import dis
import inspect
import sys
import sysconfig
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from tenuto.errors import InvalidInput, UnsupportedType
from tenuto.identity import digest

CODE, WEIGHTS = "model code", "model weights"

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_NO_BEARING = {
    *("check_state", "derived", "headroom_bytes", "migrate", "migrates_from", "priority"),
    *("turn_bytes", "was_identified_as"),
}
"""Methods of a model that cannot change what its state means."""


def fingerprint(model: object) -> dict[str, str]:
    walk = _Walk(model)
    try:
        walk.visit_object(model)
    except (UnsupportedType, RuntimeError) as error:
        raise InvalidInput(
            f"cannot hash all that {type(model).__name__} holds ({error}); give it an `identity`, "
            'such as {"weights": "version 1"}'
        ) from error
    return {CODE: digest(walk.code).hex(), WEIGHTS: digest(walk.weights).hex()}


class _Walk:
    """Goes through what a model holds, and what its own code names.

    Integers and text count only as constants: as attributes they are mostly counters, sizes of
    batches, devices and paths. The code of libraries does not count, so they can be upgraded.
    """

    def __init__(self, model: object) -> None:
        self.code: list[object] = []
        self.weights: list[bytes] = []
        self._model = model
        self._package = _package(type(model))
        self._is_in_library = False
        """A library's floats are its own settings and clocks."""
        self._seen: dict[int, object] = {id(model): model}

    def visit(self, value: Any) -> None:
        if isinstance(value, float | np.floating):
            if not self._is_in_library:
                self.weights.append(digest(float(value)))
        elif not isinstance(value, str | int | None) and id(value) not in self._seen:
            self._seen[id(value)] = value  # Kept, so that no other value takes its id.
            self._visit_new(value)

    def visit_object(self, value: object) -> None:
        self.visit(type(value))
        slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
        held = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
        if isinstance(value, torch.nn.Module):
            # Buffers that are not persistent are caches, which change with use.
            kept = value._buffers.keys() - value._non_persistent_buffers_set
            held["_buffers"] = {name: value._buffers[name] for name in kept}
        is_own = self._is_own(type(value)) or isinstance(value, SimpleNamespace)
        outer, self._is_in_library = self._is_in_library, not is_own
        for name, item in sorted(held.items()):
            self._visit_named(name, item)
        self._is_in_library = outer

    def _visit_new(self, value: Any) -> None:
        match value:
            case torch.Tensor() if hasattr(value, "__tensor_flatten__"):  # It wraps others.
                self.visit(
                    [getattr(value, name) for name in cast(Any, value).__tensor_flatten__()[0]]
                )
            case torch.Tensor() if not (value.is_meta or torch.nn.parameter.is_lazy(value)):
                dense = value.dequantize() if value.is_quantized else value.to_dense()
                self.weights.append(digest(dense))
            case np.ndarray():
                with suppress(UnsupportedType):
                    self.weights.append(digest(value))
            case Mapping():
                for key in (
                    sorted(value) if all(isinstance(key, str) for key in value) else [*value]
                ):
                    self.visit(value[key])
            case list() | tuple():
                for item in value:
                    self.visit(item)
            case type():
                for cls in filter(self._is_own, value.__mro__):
                    self._visit_class(cls)
            case FunctionType():
                self._visit_function(value)
            case MethodType():
                self.visit((value.__func__, value.__self__))
            case partial():
                self.visit((value.func, value.args, value.keywords))
            case staticmethod() | classmethod():
                self.visit(value.__func__)
            case property():
                self.visit(value.fget)
            case cached_property():
                self.visit(value.func)
            case _ if _package(type(value)) == "tenuto":
                # A model that it wraps. An engine or a session has no identity.
                self.weights += map(digest, dict(getattr(value, "identity", {})).items())
            case _ if isinstance(value, SimpleNamespace) or not _is_standard(type(value)):
                if not isinstance(value, ModuleType):
                    self.visit_object(value)

    def _visit_class(self, cls: type) -> None:
        is_model = isinstance(self._model, cls)
        for name, item in sorted(vars(cls).items()):
            # What Python wrote for a dataclass changes with Python.
            is_written = isinstance(item, FunctionType) and not _is_generated(cls, item)
            if (is_written or not name.startswith("__")) and not (is_model and name in _NO_BEARING):
                self._visit_named(name, item)

    def _visit_function(self, function: FunctionType) -> None:
        function = inspect.unwrap(function)
        if not (isinstance(function, FunctionType) and self._is_own(function)):
            return
        self.code.append(_text(function.__code__))
        self.visit((function.__defaults__, function.__kwdefaults__))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It is not yet assigned.
                self.visit(cell.cell_contents)
        steps = [step for code in _nested(function.__code__) for step in dis.Bytecode(code)]
        names = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        for name in sorted(names & function.__globals__.keys()):
            self._visit_named(name, item := function.__globals__[name])
            if isinstance(item, ModuleType) and self._is_own(item):
                for attribute in sorted(attributes & vars(item).keys()):
                    self._visit_named(attribute, vars(item)[attribute])

    def _visit_named(self, name: str, value: object) -> None:
        if name.isupper() and isinstance(value, int) and not self._is_in_library:
            self.code.append((name, int(value)))
        else:
            self.visit(value)

    def _is_own(self, item: Any) -> bool:
        """Whether it is from the model's package, or from any other that is not installed."""
        if (package := _package(item)) == "tenuto" or _is_standard(item):
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._package or not file.startswith(_LIBRARIES)


def _is_generated(cls: type, method: FunctionType) -> bool:
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    return dataclasses.is_dataclass(cls) and code.co_filename.startswith("<string")


def _package(item: Any) -> str:
    module = item.__name__ if isinstance(item, ModuleType) else item.__module__
    return str(module).partition(".")[0]


def _is_standard(item: Any) -> bool:
    return _package(item) in sys.stdlib_module_names


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _text(code: CodeType) -> object:
    """Source, less its comments, docstrings and layout, which outlasts a version of Python."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, SyntaxError):
        return _compiled(code)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


def _compiled(code: CodeType) -> object:
    def constants(each: CodeType) -> list[str]:
        plain = (item for item in each.co_consts if not isinstance(item, CodeType))
        return [repr(sorted(map(repr, c)) if isinstance(c, frozenset) else c) for c in plain]

    return [(each.co_code, each.co_names, constants(each)) for each in _nested(code)]
