"""Takes the third turn of each kind's stored session, and prints its numbers and its cost."""

import json
import sys
from pathlib import Path

from tenuto import Engine
from tests.families.kinds import KINDS

if __name__ == "__main__":
    root = Path(sys.argv[1])
    results = {}
    for name, make in KINDS.items():
        kind = make(root / name)
        with Engine(kind.model, store=root / f"{name}.store", prefix_cache=False) as engine:
            content, options = kind.turn(2)
            reply = engine.session("a", create=False).send(content, **options)
            results[name] = kind.numbers(reply), engine.stats().computed
    print(json.dumps(results))
