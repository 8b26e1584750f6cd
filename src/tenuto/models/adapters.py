"""A model's LoRA adapters: found by name or path, and known by their content."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from tenuto.errors import InvalidInput, NotFound
from tenuto.identity import digest
from tenuto.models.hub import find_folder
from tenuto.models.peft import FILES, Adapter, read_adapter

Source = str | os.PathLike[str]

KEPT_ADAPTERS = 32
KEPT_BYTES = 2**30
# File times are coarse, so a file this new could change again and keep its stamp.
SETTLING_NS = 2 * 10**9


class Applied(NamedTuple):
    """An adapter at a scale. It stays valid whatever becomes of its files."""

    key: str
    """Covers the content and the scale, and neither name nor path."""
    weights: Any
    """In the form that the model's forward pass takes."""


class _Kept(NamedTuple):
    applied: Applied
    nbytes: int
    stamps: dict[Path, object]
    """The folders known to hold it, each for as long as its files keep this stamp."""


class Adapters:
    """Keeps the latest few loaded. `bind` checks an adapter against the model and converts it."""

    names_only = False
    """A server sets this, so that no request or snapshot can make it read a file."""

    def __init__(
        self, named: Mapping[str, Source] | None, bind: Callable[[Adapter, float], Any]
    ) -> None:
        named = {} if named is None else named
        if not isinstance(named, Mapping) or not all(isinstance(n, str) and n for n in named):
            raise InvalidInput(f"adapters must be a dictionary of names to folders, not {named!r}")
        self._bind = bind
        self._folders = {name: _find(source) for name, source in named.items()}
        self._kept: OrderedDict[tuple[str, float], _Kept] = OrderedDict()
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
            for key, kept in self._kept.items():
                if stamp and key[1] == scale and kept.stamps.get(folder) == stamp:
                    self._kept.move_to_end(key)
                    return kept.applied
        content = read_adapter(folder)
        key = content.digest, scale
        kept = self._kept.get(key) or _Kept(
            Applied(digest(key).hex(), self._bind(content, scale)), content.nbytes, {}
        )
        with self._lock:
            kept = self._kept.setdefault(key, kept)
            kept.stamps[folder] = stamp
            self._kept.move_to_end(key)
            while len(self._kept) > 1 and self._is_overfull():
                self._kept.popitem(last=False)
        return kept.applied

    def _is_overfull(self) -> bool:
        nbytes = sum(kept.nbytes for kept in self._kept.values())
        return len(self._kept) > KEPT_ADAPTERS or nbytes > KEPT_BYTES

    def _folder(self, adapter: Source) -> Path:
        if isinstance(adapter, str) and adapter in self._folders:
            return self._folders[adapter]
        unknown = f"there is no adapter {adapter!r:.100}; this model has "
        unknown += ", ".join(self._folders) or "none"
        if self.names_only:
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
        stats = [(folder / name).stat() for name in FILES]
    except OSError:
        return None
    if any(time.time_ns() - stat.st_ctime_ns < SETTLING_NS for stat in stats):
        return None
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
