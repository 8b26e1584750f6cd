"""Many replicas of the server on Ray Serve. `app` is the import path for `serve deploy`.

Nothing here imports Ray, which reads its settings as it is imported.
"""

import os
from pathlib import Path
from typing import Any

from tenuto.errors import InvalidInput, import_extra

__all__ = ["app"]


def app(args: dict[str, Any]) -> Any:
    """The Ray Serve application for `model`, with the keywords of `Engine` and `create_app`.

    `api_keys` may name a file. `drain` and `verbose` are those of `tenuto serve`.
    """
    deployments = import_extra("tenuto.serve.cluster.deployments", "cluster")
    from tenuto.serve.cluster.safety import require_safe
    from tenuto.serve.http.tenants import read_keys
    from tenuto.serve.recipe import Recipe

    options = dict(args)
    if not isinstance(model := options.pop("model", None), str):
        raise InvalidInput("give `model` under the application's args: a hub name or a folder")
    if isinstance(keys := options.get("api_keys"), str | os.PathLike):
        options["api_keys"] = read_keys(Path(keys))

    def take(*names: str) -> dict[str, Any]:
        return {name: options.pop(name) for name in names if name in options}

    # The front needs these two. A replica sorts out the rest, which takes importing torch.
    for_app, own = take("api_keys", "allow_origins"), take("drain", "verbose")
    recipe = Recipe(model, options, for_app, **own)
    if type(recipe.drain) is not int or recipe.drain < 0:
        raise InvalidInput(f"drain is a whole number of seconds, not {recipe.drain!r:.80}")
    require_safe(recipe, one_machine=False)
    return deployments.behind_proxy(recipe)
