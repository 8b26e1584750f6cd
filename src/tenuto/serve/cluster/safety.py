"""The options under which replicas could lose or fork a session."""

from tenuto.errors import InvalidInput
from tenuto.serve.recipe import Recipe


def require_safe(recipe: Recipe, *, one_machine: bool) -> None:
    recipe.access()
    store = recipe.engine.get("store")
    if store is None:
        raise InvalidInput(
            "replicas need a store, through which they share sessions; give one: "
            + ("a folder or " if one_machine else "")
            + "s3://bucket/prefix"
        )
    if not one_machine and not str(store).startswith("s3://"):
        raise InvalidInput(
            f"each node of a cluster would have its own folder {store}, and its own copy of a "
            "session; give a store that all of them reach: s3://bucket/prefix"
        )
    if recipe.engine.get("durability") == "suspend":
        raise InvalidInput(
            'with durability "suspend", two replicas could each acknowledge a different turn of '
            "one session; leave durability out"
        )
