import errno
import os

import pytest
from numba.core import caching, config

from tenuto.kernels.cpu.compiler import compile_entry


def double(number):
    return 2 * number


@pytest.fixture
def compiles(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))

    def compiles():
        assert compile_entry(double, 1)(21) == 42
        return "Compiling" in capsys.readouterr().err

    return compiles


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_warm_cache_is_used_though_it_is_read_only(compiles, monkeypatch):
    assert compiles()
    # Permissions would not stop root.
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", failing(errno.EROFS))
    assert not compiles()


def test_a_full_disk_costs_only_the_next_compilation(compiles, monkeypatch, caplog, tmp_path):
    with monkeypatch.context() as full:
        full.setattr(caching.IndexDataCacheFile, "_save_data", failing(errno.ENOSPC))
        assert compiles()
    assert all(part in caplog.text for part in (str(tmp_path), "No space", "NUMBA_CACHE_DIR"))
    assert compiles()
    assert not compiles()
