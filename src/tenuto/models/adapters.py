"""A model's LoRA adapters: found by name or path, and known by their content."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import LRUCache

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import digest
from tenuto.models.hub import find_folder
from tenuto.models.peft import FILES, TEMPLATE_FILES, Adapter, read_adapter, read_template

Source = str | os.PathLike[str]

KEPT_ADAPTERS = 32
KEPT_BYTES = 2**30
KNOWN_FOLDERS = 1024
# File times are coarse, so a file this new could change again and keep its stamp.
SETTLING_NS = 2 * 10**9

names_only = ContextVar("names_only", default=False)
"""A server sets this while it answers, so that no request or snapshot can make it read a file."""


class Applied(NamedTuple):
    """An adapter at a scale. It stays valid whatever becomes of its files."""

    key: str
    """Covers the content and the scale, and neither name nor path."""
    weights: Any
    """In the form that the model's forward pass takes."""
    template: str | None = None
    """The chat template that was saved with it."""


class _Kept(NamedTuple):
    applied: Applied
    nbytes: int

    def share(self) -> int:
        """Of `KEPT_BYTES`, such that no more than `KEPT_ADAPTERS` fit, and any one does."""
        return min(max(self.nbytes, KEPT_BYTES // KEPT_ADAPTERS), KEPT_BYTES)


class Adapters:
    """Keeps the latest few loaded. `bind` checks an adapter against the model and converts it."""

    def __init__(
        self, named: Mapping[str, Source] | None, bind: Callable[[Adapter, float], Any]
    ) -> None:
        named = {} if named is None else named
        if not isinstance(named, Mapping) or not all(isinstance(n, str) and n for n in named):
            raise InvalidInput(f"adapters must be a dictionary of names to folders, not {named!r}")
        self._bind = bind
        self._folders = {name: _find(source) for name, source in named.items()}
        self._kept: LRUCache[tuple[str, float], _Kept] = LRUCache(KEPT_BYTES, _Kept.share)
        self._digests: LRUCache[tuple[Path, object], tuple[str, str | None]] = LRUCache(
            KNOWN_FOLDERS
        )
        """What a folder holds, for as long as its files keep this stamp."""
        self._lock = threading.Lock()
        for name in named:
            self.get(name)  # A bad one is better refused now than at its first use.

    @property
    def names(self) -> list[str]:
        return list(self._folders)

    def get(self, adapter: Source, scale: float = 1.0) -> Applied:
        """What a name, a folder or a hub name holds now. It may read files."""
        if isinstance(scale, bool) or not isinstance(scale, Real) or not abs(scale) < 1e6:
            raise InvalidInput(f"adapter_scale must be a number such as 1.0, not {scale!r:.50}")
        scale, folder = float(scale), self._folder(adapter)
        stamp = _stamp(folder)
        with self._lock:
            known = self._digests.get((folder, stamp)) if stamp else None
            if known and (kept := self._kept.get((known[0], scale))):
                return kept.applied._replace(template=known[1])
        content, template = read_adapter(folder), read_template(folder)
        key = content.digest, scale
        with self._lock:
            self._digests[folder, stamp] = content.digest, template
            kept = self._kept.get(key)
        kept = kept or _Kept(Applied(digest(key).hex(), self._bind(content, scale)), content.nbytes)
        with self._lock:
            return self._kept.setdefault(key, kept).applied._replace(template=template)

    def _folder(self, adapter: Source) -> Path:
        if isinstance(adapter, str) and adapter in self._folders:
            return self._folders[adapter]
        unknown = f"there is no adapter {adapter!r:.100}; this model has "
        unknown += ", ".join(self._folders) or "none"
        if names_only.get():
            raise NotFound(unknown)
        # Unlike `Path.is_dir`, this never raises.
        if isinstance(adapter, str) and "/" not in adapter and not os.path.isdir(adapter):  # noqa: PTH112
            raise NotFound(f"{unknown}, and a folder or a hub name works too")
        return _find(adapter)


def _find(source: object) -> Path:
    if not isinstance(source, str | os.PathLike) or not source:
        raise InvalidInput(f"an adapter is a name, a folder or a hub name, not {source!r:.100}")
    return find_folder(source, "adapter").absolute()


def _stamp(folder: Path) -> object:
    """Changes whenever the files do; None if that cannot be promised."""
    try:
        names = [*FILES, *(name for name in TEMPLATE_FILES if (folder / name).exists())]
        stats = [(folder / name).stat() for name in names]
    except OSError:
        return None
    if any(time.time_ns() - stat.st_ctime_ns < SETTLING_NS for stat in stats):
        return None
    return tuple((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats)
