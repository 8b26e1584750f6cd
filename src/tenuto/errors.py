"""What a user can cause to go wrong. Each message names the cause and a remedy."""

from importlib import import_module
from types import ModuleType


class TenutoError(Exception):
    """The base of tenuto's errors. `code` is stable, and HTTP answers repeat it."""

    code = "error"


class InvalidInput(TenutoError, ValueError):
    """An argument, option or payload is not one that the call takes."""

    code = "invalid_input"


class UnsupportedType(InvalidInput, TypeError):
    """A value has no canonical form, so it can be neither hashed nor stored."""

    code = "unsupported_type"


class NotFound(TenutoError, LookupError):
    """The model, session or file does not exist."""

    code = "not_found"


class Conflict(TenutoError):
    """The call clashes with a running turn, another writer or what already exists."""

    code = "conflict"


class ContextOverflow(TenutoError):
    """The sequence would be longer than the model's context."""

    code = "context_length_exceeded"


class OverBudget(TenutoError):
    """The state would not fit in the memory budget."""

    code = "over_budget"


class CorruptSnapshot(TenutoError):
    """Stored state is damaged, of a newer format, or was made by another model."""

    code = "corrupt_snapshot"


class StoreError(TenutoError):
    """The disk or the bucket failed."""

    code = "store_error"


class Disconnected(TenutoError, ConnectionError):
    """A client got no answer from its server. The call may or may not have taken effect."""

    code = "disconnected"


class MissingExtra(TenutoError, ImportError):
    """The feature needs packages that are not installed."""

    code = "missing_extra"


def require_bool(name: str, value: object) -> None:
    """Text such as "false" would otherwise count as true."""
    if not isinstance(value, bool):
        raise InvalidInput(f"{name} must be True or False, not {value!r:.80}")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that depends on an extra, or say how to install that extra."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f'this needs the package {error.name!r}; run pip install ".[{extra}]" in the source '
            f'folder, or pip install "tenuto[{extra}] @ URL" with the URL that tenuto came from'
        ) from error
