"""`tenuto sessions`: look after a store, with no model loaded."""

from __future__ import annotations

import json
import re
from contextlib import closing, suppress
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal
from rich.table import Column, Table

from tenuto.cli.terminal import content_text, count, note, out, printable
from tenuto.errors import CorruptSnapshot, InvalidInput, NotFound

if TYPE_CHECKING:  # The store brings NumPy, which `--help` should not wait for.
    from tenuto.store import Head, Listing, Store

app = typer.Typer(help="List, show, verify and remove stored sessions.", no_args_is_help=True)

Location = Annotated[
    str, typer.Option("--store", metavar="DIR|s3://…", help="The folder or bucket of sessions.")
]
Tenant = Annotated[str, typer.Option(help="The tenant that the ids belong to.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_DURATION = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([smhd])\s*")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@app.command("list")
def list_sessions(
    store: Location,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's sessions.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the sessions that can be read."""
    with _open(store) as opened:
        found = opened.sessions(tenant)
    if as_json:
        print(json.dumps([_summary(each) for each in found], indent=2))
        return
    if not found:
        note("There are no sessions.")
        return
    tenants = any(each.tenant for each in found)
    table = _table(*["tenant"][:tenants], "id", "turns", "updated", "forked from")
    for each in found:
        parent = each.info.get("parent")
        origin = "" if parent is None else f"{parent} at turn {each.info.get('forked_at')}"
        cells = (*[each.tenant][:tenants], each.id, each.turns, _time(each.updated), origin)
        table.add_row(*map(_line, cells))
    out.print(table)


@app.command()
def show(id: str, store: Location, tenant: Tenant = "", as_json: AsJson = False) -> None:
    """Show a session's model, state and messages."""
    from tenuto.store import inspection

    with _open(store) as opened:
        if (head := opened.read(tenant, id)) is None:
            raise _not_found(id, store)
        messages = inspection.plain_values(opened, head, "messages")
    details = _details(head)
    if as_json:
        print(json.dumps(details | {"messages": messages}, indent=2))
        return
    rows = {
        "id": id,
        "turns": f"{details['turns']}, of which {details['rewindable']} can be rewound",
        "updated": _time(head.updated),
        "stored": f"{decimal(details['stored_bytes'])} with its history",
        **details["model"],
        **{
            name: f"{each['kind']}, {count(each['chunks'], 'chunk')}, {decimal(each['bytes'])}"
            for name, each in details["objects"].items()
        },
    }
    table = _table("", "")
    table.show_header = False
    for row in rows.items():
        table.add_row(*map(_line, row))
    out.print(table)
    for message in messages:
        if isinstance(message, dict):
            out.print(f"\n{_line(message.get('role'))}", style="bold")
            out.print(printable(content_text(message.get("content"))), soft_wrap=True)


@app.command()
def verify(
    store: Location,
    ids: Annotated[list[str] | None, typer.Argument(help="All sessions if left out.")] = None,
    tenant: Tenant = "",
) -> None:
    """Check every stored byte against its checksum. Exits with 1 if anything is damaged."""
    from tenuto.store import inspection

    with _open(store) as opened:
        keys = _existing(opened, tenant, ids, store) if ids else None
        verdicts = list(inspection.verify(opened, keys))
    for key, listing, problems in verdicts:
        name = f"heads/{key}" if listing is None else f"{listing.tenant}/{listing.id}".lstrip("/")
        for problem in problems:
            out.print(_line(f"{name}: {problem}"), soft_wrap=True)
    damaged = sum(bool(each.problems) for each in verdicts)
    out.print(f"Checked {count(len(verdicts), 'session')}: {damaged or 'none'} damaged.")
    raise typer.Exit(1 if damaged else 0)


@app.command()
def rm(
    ids: list[str],
    store: Location,
    tenant: Tenant = "",
    erase: Annotated[
        bool,
        typer.Option(
            "--erase", help="Also remove all that is left of them, even if deleted before."
        ),
    ] = False,
) -> None:
    """Delete sessions, even damaged ones. Without --erase, their chunks stay until `gc`."""
    from tenuto.store import erasure

    ids = list(dict.fromkeys(ids))
    with _open(store) as opened:
        found = _existing(opened, tenant, ids, store, missing_ok=erase)
        heads = {id: _head_if_whole(opened, tenant, id) for id in ids}
        for id, head in heads.items():
            erasure.remove_copies(opened, tenant, erasure.page_digests(head))
            opened.delete(tenant, id)
        if erase:
            erasure.remove_tenants_prefixes(opened, tenant)
            erasure.erase_remains(opened, tenant, heads)
    out.print(f"{'Erased' if erase else 'Deleted'} {count(len(found), 'session')}.")
    if len(found) < len(ids):
        note(f"{len(ids) - len(found)} of those ids named no session; any remains are erased.")


@app.command()
def gc(
    store: Location,
    expire_after: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Also delete sessions idle this long, such as 12h or 30d."
        ),
    ] = None,
) -> None:
    """Free the chunks that no session needs. Safe while the store is in use."""
    seconds = None if expire_after is None else _parse_duration(expire_after)
    with _open(store) as opened:
        report = opened.gc(expire_after=seconds)
    out.print(
        f"Removed {count(report.sessions_expired, 'expired session')} and "
        f"{count(report.chunks_removed, 'chunk')} ({decimal(report.bytes_removed)}); kept "
        f"{count(report.sessions_kept, 'session')} ({decimal(report.bytes_kept)}).",
        soft_wrap=True,
    )
    if report.damaged:
        note(f"Passed over {count(len(report.damaged), 'damaged session')}; see `verify`.")


def _open(location: str) -> closing[Store]:
    from tenuto.store import Store

    return closing(Store(location, create=False))


def _not_found(id: str, location: str) -> NotFound:
    return NotFound(f"there is no session {id!r} in {location}; `list` shows ids and tenants")


def _existing(
    store: Store, tenant: str, ids: list[str], location: str, *, missing_ok: bool = False
) -> list[str]:
    from tenuto.store.head import head_key

    keys = {head_key(tenant, id): id for id in ids}
    missing = [key for key in keys if store.backend.load(key).data is None]
    if missing and not missing_ok:
        raise _not_found(keys[missing[0]], location)
    return [key for key in keys if key not in missing]


def _head_if_whole(store: Store, tenant: str, id: str) -> Head | None:
    with suppress(CorruptSnapshot):
        return store.read(tenant, id)
    return None


def _parse_duration(text: str) -> float:
    if not (match := _DURATION.fullmatch(text)):
        raise InvalidInput(
            f"--expire-after takes a time such as 90s, 15m, 12h or 30d, not {text!r}"
        )
    return float(match[1]) * _SECONDS[match[2]]


def _summary(listing: Listing) -> dict[str, Any]:
    fields = listing._asdict()
    return {**fields.pop("info"), **fields}


def _details(head: Head) -> dict[str, Any]:
    manifest = head.manifest
    return _summary(head.file.listing) | {
        "rewindable": len(manifest.savepoints) - 1,
        "stored_bytes": sum(ref.size for ref in manifest.refs().values()),
        "model": manifest.model,
        "objects": {
            name: {"kind": kind, "chunks": len(chunks), "bytes": sum(ref.size for ref in chunks)}
            for name, (kind, _, chunks) in manifest.savepoints[-1].objects.items()
        },
    }


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)


def _line(value: object) -> str:
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def _time(unix: float) -> str:
    return datetime.fromtimestamp(unix).strftime("%Y-%m-%d %H:%M:%S")
