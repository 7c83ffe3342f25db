"""Runs the chosen groups, each in a scratch directory of its own."""

import argparse
from collections.abc import Callable
from pathlib import Path

from . import agents, fairness, governance, memory, mount, remote, review, scale, stalls, store, team, tools, workflow
from .harness import Bench
from .trees import Trees

GROUPS: dict[str, Callable[[Bench], None]] = {
    "mount": mount.run,
    "stalls": stalls.run,
    "tools": tools.run,
    "workflow": workflow.run,
    "review": review.run,
    "scale": scale.run,
    "store": store.run,
    "memory": memory.run,
    "team": team.run,
    "governance": governance.run,
    "remote": remote.run,
    "fairness": fairness.run,
    "agents": agents.run,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of: {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--quick", action="store_true", help="leave out the Linux tree, and shrink the long runs")
    parser.add_argument("--trees", type=Path, required=True, help="where the unpacked source trees are kept")
    args = parser.parse_args()
    if unknown := set(args.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")
    trees = Trees(args.trees)
    for name in args.groups or GROUPS:
        print(f"\n### {name}\n\n| Work | Section | Against | Ratio |\n|---|---|---|---|", flush=True)
        with Bench(trees, args.quick) as bench:
            GROUPS[name](bench)


main()
