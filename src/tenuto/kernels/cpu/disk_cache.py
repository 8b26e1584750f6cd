"""Where compiled kernels are kept between runs.

Numba's own cache uses only a folder that it can write, so it passes over a warm one in a read-only
image, and it fails a compilation whose result it cannot save.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core import caching, config

_log = logging.getLogger("tenuto.kernels")


class DiskCache(caching.NullCache):
    """Loads from any of Numba's folders, and saves to the first that takes it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        places = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if config.CACHE_DIR:  # type: ignore[attr-defined]
            places = [caching.UserProvidedCacheLocator]
        self._caches = [_cache_at(place, function) for place in places]

    def load_overload(self, signature: object, context: object) -> Any:
        for cache in self._caches:
            with suppress(OSError):
                if compiled := cache.load_overload(signature, context):
                    return compiled
        return None

    def save_overload(self, signature: object, compiled: object) -> None:
        failures = []
        for cache in self._caches:
            try:
                cache.save_overload(signature, compiled)
                return
            except OSError as error:
                failures.append(f"{cache.cache_path} ({error.strerror})")
        _log.warning(
            "Cannot keep the compiled kernel in %s, so the next start compiles it again; make room "
            "there, or set NUMBA_CACHE_DIR to another folder",
            " or ".join(failures),
        )


def _cache_at(place: Any, function: Callable[..., Any]) -> Any:
    class Locator(place):  # type: ignore[misc]
        @classmethod
        def from_function(cls, function: object, file: str) -> "Locator":
            return cls(function, file)

    class Results(caching.CompileResultCacheImpl):
        _locator_classes = [Locator]  # noqa: RUF012

    class Cache(caching.FunctionCache):
        _impl_class = Results

    return Cache(function)  # type: ignore[no-untyped-call]
