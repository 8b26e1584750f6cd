"""A model that the command line names as `file.py:Name` or `module:Name`."""

import inspect
import re
import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from tenuto.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from tenuto.ops.model import Model

# A hub's `owner/name:Q4_K_M` has a slash, which no module has. `folder:Q4_K_M` has GGUF files.
_REFERENCE = re.compile(r"(.+\.py|\w+(?:\.\w+)*):(\w+)")


class OwnModel(NamedTuple):
    source: str
    name: str

    @classmethod
    def named_by(cls, model: str) -> "OwnModel | None":
        path = Path(model).expanduser()
        if path.suffix == ".py" and path.is_file():
            raise InvalidInput(f"say which model in that file to serve, as in {model}:Name")
        found = _REFERENCE.fullmatch(model)
        if not found or path.exists() or any(Path(found[1]).rglob("*.gguf")):
            return None
        return cls(*found.groups())

    def load(self, options: Mapping[str, Any]) -> "Model":
        """The name is a model's, or that of a class or a function which `options` go to."""
        from tenuto.ops.model import Model

        module = _run_file(self.source) if self.source.endswith(".py") else _import(self.source)
        if not hasattr(module, self.name):
            classes = {name: each for name, each in vars(module).items() if isinstance(each, type)}
            names = [name for name, each in classes.items() if Model in each.__mro__[1:]]
            raise NotFound(
                f"{self.source} has no {self.name}; its models are {', '.join(names) or 'none'}"
            )
        found = getattr(module, self.name)
        if inspect.isabstract(found):
            missing = ", ".join(sorted(found.__abstractmethods__))
            raise InvalidInput(f"{self.name} is not a whole model; define its {missing}")
        if callable(found) and not isinstance(found, Model):
            try:
                inspect.signature(found).bind(**options)
            except TypeError as error:
                raise InvalidInput(
                    f"cannot call {self.name}: {error}; give what it takes, and nothing else, as "
                    "--model-option NAME=VALUE"
                ) from None
            found = found(**options)
        elif options:
            raise InvalidInput(f"{', '.join(options)} cannot apply to {self.name}, which is made")
        if not isinstance(found, Model):
            raise InvalidInput(
                f"{self.name} gives what is not a model but of type {type(found).__name__}; name "
                "a tenuto.ops.Model, its class, or a function that returns one"
            )
        return found


def _run_file(source: str) -> ModuleType:
    """As `import` would from its folder: stored state knows a class by its module's name."""
    path = Path(source).expanduser().resolve()
    if not path.is_file():
        raise NotFound(f"there is no file {source}; check the path")
    if path.stem in sys.modules or path.stem in sys.stdlib_module_names:
        raise InvalidInput(f"{path.name} has the name of another module; rename the file")
    sys.path.insert(0, str(path.parent))
    spec = spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One that the module itself imports.
            raise
        raise NotFound(f"there is no module {name}; install it, or give its file's path") from None
