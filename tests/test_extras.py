"""A feature whose packages are missing says how to install them."""

import re
import sys
import tomllib
from pathlib import Path

import pytest

import tenuto
from tenuto.errors import MissingExtra

ROOT = Path(__file__).parents[1]


def test_a_missing_package_names_its_extra_for_a_checkout_and_for_a_url(monkeypatch):
    monkeypatch.setitem(sys.modules, "tenuto.client.client", None)
    with pytest.raises(MissingExtra) as caught:
        _ = tenuto.Client
    assert 'pip install ".[client]"' in str(caught.value)
    assert 'pip install "tenuto[client] @ URL"' in str(caught.value)


def test_every_extra_that_an_error_can_name_exists():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    named = set(re.findall(r'import_extra\("[^"]+", "([^"]+)"\)', source))
    assert named == project["optional-dependencies"].keys() - {"dev"}
