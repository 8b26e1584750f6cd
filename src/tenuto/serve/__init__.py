"""The HTTP server: OpenAI's routes, sessions, OpenPI, metrics and the dashboard."""

from typing import TYPE_CHECKING, Any

from tenuto.errors import import_extra

if TYPE_CHECKING:
    from tenuto.serve.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    if name == "create_app":
        return import_extra("tenuto.serve.app", "serve").create_app
    raise AttributeError(f"module 'tenuto.serve' has no attribute {name!r}")
