"""Race OpenAI-compatible servers on the same prompts, in alternating order.

Each server is NAME=URL, or NAME=serve followed by flags to start `tenuto serve` for the race:

    python benchmarks/race.py tenuto=serve "int8=serve --weights int8" other=http://127.0.0.1:8081

Ratios are each server's time over the first one's.
"""

import argparse
import asyncio
import random
import shlex
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text
from serving import MODEL, serving
from workloads import WORKLOADS, RaceError, measure

DEFAULT_WORKLOADS = [name for name in WORKLOADS if name not in ("edit", "gap")]
COLOURS = "#0f766e", "#cfc9be", "#8f897d", "#57534a"


def race(servers, workloads, repeats, seed):
    """Gives each repeat's figures, by workload and server."""
    order = [
        (repeat, workload, name)
        for repeat in range(repeats)
        for workload in workloads
        for name in (reversed(servers) if repeat % 2 else servers)
    ]
    runs = defaultdict(list)
    # One line a run: a live progress bar would take time from the servers.
    for number, (repeat, workload, name) in enumerate(order, 1):
        print(f"[{number}/{len(order)}] {workload} on {name}: ", end="", flush=True)
        try:
            figures = asyncio.run(measure(servers[name], workload, f"{seed}/{workload}/{repeat}"))
        except (RaceError, httpx.HTTPError) as error:
            raise SystemExit(f"failed with {error!r}") from error
        print(f"{figures['seconds']:.2f} s", flush=True)
        runs[workload, name].append(figures)
    return runs


def ratio(runs, workload, name, base):
    pairs = zip(runs[workload, name], runs[workload, base], strict=True)
    return median(theirs["seconds"] / ours["seconds"] for theirs, ours in pairs)


def report(runs, names):
    table = Table("workload", "server", "seconds", "ratio", "first token", "prompt tokens computed")
    for (workload, name), repeats in runs.items():
        seconds, first, computed = (median(run[key] for run in repeats) for key in repeats[0])
        times = f"{ratio(runs, workload, name, names[0]):.2f}x"
        cells = workload, name, f"{seconds:.2f}", times, f"{first:.2f}", f"{computed:.0f}"
        table.add_row(*map(Text, cells), end_section=name == names[-1])
    Console(width=100).print(table)


def draw(runs, names, workloads, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.28 * len(names) * len(workloads)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(names)
    for index, name in enumerate(names):
        seconds = [median(run["seconds"] for run in runs[each, name]) for each in workloads]
        labels = [
            f"{time:.1f} s" + (f"  ({ratio(runs, each, name, names[0]):.1f}x)" if index else "")
            for time, each in zip(seconds, workloads, strict=True)
        ]
        rows = [row - 0.4 + (index + 0.5) * height for row in range(len(workloads))]
        colour = COLOURS[index % len(COLOURS)]
        bars = axes.barh(rows, seconds, height, label=name, color=colour)
        axes.bar_label(bars, labels, padding=4)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.set_xlabel("wall time in seconds; shorter is better")
    axes.margins(x=0.2)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
    print(f"drew {path}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default=MODEL, help="for NAME=serve; default: %(default)s")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", default=random.randrange(10**9), help="servers remember prompts")
    parser.add_argument("--chart", type=Path, help="a PNG file to draw")
    args = parser.parse_args()
    servers = dict(server.split("=", 1) for server in args.servers if "=" in server)
    if len(servers) != len(args.servers):
        parser.error("give each server as NAME=URL, with a name of its own")
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    workloads = list(dict.fromkeys(args.workloads))
    with ExitStack() as stack:
        for name, target in servers.items():
            if (words := shlex.split(target))[:1] == ["serve"]:
                print(f"starting {name}", flush=True)
                servers[name], _ = stack.enter_context(serving(args.model, *words[1:]))
        runs = race(servers, workloads, args.repeats, args.seed)
    report(runs, list(servers))
    if args.chart:
        draw(runs, list(servers), workloads, args.chart)


if __name__ == "__main__":
    main()
