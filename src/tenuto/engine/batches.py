"""What `send_all` takes and gives, on an engine or a client."""

from collections.abc import Iterable
from typing import Any

from tenuto.errors import InvalidInput


def unpack_turns(
    turns: object, kind: type, shared: dict[str, Any]
) -> list[tuple[Any, Any, dict[str, Any]]]:
    def unpack(turn: object) -> tuple[Any, Any, dict[str, Any]]:
        match turn:
            case (session, content) if isinstance(session, kind):
                return session, content, shared
            case (session, content, dict(own)) if isinstance(session, kind):
                return session, content, shared | own
        raise InvalidInput(
            f"send_all takes a list of (session, content[, options]), but got {turn!r:.80}"
        )

    return list(map(unpack, turns if isinstance(turns, Iterable) else [turns]))


def raise_first(results: list[Any]) -> list[Any]:
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results
