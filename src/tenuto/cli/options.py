"""Options that several commands take."""

from typing import Annotated, Any

from typer import Option

Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")]
Memory = Annotated[str | None, Option(help="The budget for state, such as 2GiB.")]
Migrate = Annotated[
    bool, Option("--migrate", help="Take over sessions that another model or dtype stored.")
]
Revision = Annotated[
    str | None, Option(help="A hub model's branch, tag or commit; otherwise the one first used.")
]
SessionId = Annotated[str, Option(help="The session to start or resume.")]
Store = Annotated[str | None, Option(help="Keep sessions in this folder or s3:// URL.")]
StoreCache = Annotated[
    bool | None, Option(help="Store what the model could rebuild. By default the model decides.")
]
System = Annotated[str | None, Option(help="The system prompt of a new session.")]
Threads = Annotated[
    int | None, Option(min=1, help="Compute threads; otherwise the cores that it may use.")
]
Weights = Annotated[
    str | None, Option(help="int8 or int4 to quantise; otherwise the checkpoint's precision.")
]


def given(**options: Any) -> dict[str, Any]:
    """Without the flags that were left out, so that the library's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}
