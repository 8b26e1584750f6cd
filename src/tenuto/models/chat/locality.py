"""Tells from its source whether a chat template writes each message without regard to the rest."""

from functools import cache

from jinja2 import Environment, TemplateError, nodes


@cache
def writes_messages_apart(template: str) -> bool:
    """Whether each message's text can depend on no message but itself and the first ones.

    That holds if the template only reads or drops the first message, and loops over the messages
    with no counter and nothing carried from one to the next.
    """
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(template)
    except TemplateError:
        return False
    watched, harmless = {"messages", "loop", "namespace"}, set[int]()
    for node in tree.find_all(nodes.Node):
        match node:
            case nodes.Break():
                return False
            case nodes.Assign(target=nodes.Name(name=alias), node=value):
                used = _without_first(value)
                if isinstance(used, nodes.Name) and used.name in watched:
                    watched.add(alias)
                    harmless.add(id(used))
            case (
                nodes.For(iter=used, test=None)
                | nodes.Getitem(node=used, arg=nodes.Const(value=0))
                | nodes.Getattr(node=used, attr="first" | "last")
            ):
                harmless.add(id(used))
    uses = (each for each in tree.find_all(nodes.Name) if each.ctx == "load")
    return all(id(each) in harmless for each in uses if each.name in watched)


def _without_first(value: nodes.Node) -> nodes.Node:
    """`x` for `x[1:]`, and anything else as it is."""
    match value:
        case nodes.Getitem(arg=nodes.Slice(start=nodes.Const(value=1), stop=None, step=None)):
            return value.node
    return value
