"""What makes two tokenizers the same, however their files were written."""

import json
from pathlib import Path
from typing import Any

from tenuto.identity import digest
from tenuto.models.hub import read_json

# Text on which normalisers and pre-tokenizers differ. Their JSON changes with each library.
_PROBE = (
    "  Hello, World!It's 1234567.89 I'LL\tdon't camelCase_x=[a-b];\r\n\n"
    "    caf\u00e9 cafe\u0301 \ufb01 \uff21 \u00a0\u041f\u0440\u0438 \u4f60\u597d \U0001f3bb  \n"
)


def identify(backend: Any) -> str:
    """A digest of its vocabulary, its merges, and what it makes of a probe."""
    merges = json.loads(backend.to_str())["model"].get("merges", [])
    probed = backend.encode(_PROBE, add_special_tokens=False).ids
    return digest(json.dumps([backend.get_vocab(), merges, probed], sort_keys=True)).hex()


def identify_by_source(source: object, backend: Any) -> str:
    """For one that was built from this plain data, which is seconds quicker to digest."""
    probed = backend.encode(_PROBE, add_special_tokens=False).ids
    return digest(json.dumps([source, probed])).hex()


def identify_by_file(folder: Path, backend: Any) -> str:
    """As release 0.1.0 did."""
    file = folder / "tokenizer.json"
    content = read_json(file) if file.exists() else backend.get_vocab()
    return digest(json.dumps(content, sort_keys=True)).hex()
