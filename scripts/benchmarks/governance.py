"""What grants, scopes and rooms cost."""

from functools import partial

from .harness import Bench, compare
from .mount import grep_all

MEMBERS = 50


def run(bench: Bench) -> None:
    bench.sh(f"for i in $(seq {MEMBERS}); do section agent login m$i; done")
    many_records(bench)
    scoped_reads(bench)


def many_records(bench: Bench) -> None:
    records = 1000 if bench.quick else 10_000
    for name in ["few", "many"]:
        bench.create(name, bench.trees.tiny())
        bench.sh(f"section fs grant {name} m1 --role writer")
    # Half stand side by side, and half are grants and revocations in the committer's own history.
    bench.sh(
        f"for i in $(seq {records // 2}); do section fs grant many m$((i % 49 + 2)) --role reader --name g$i; done"
    )
    bench.sh(f"for i in $(seq {records // 4}); do section fs grant many m1 --role writer; done")
    bench.sh("for name in few many; do section --as m1 fs attach $name $name; done")

    def commit(name: str) -> float:
        line = bench.edit(f"{name}/kernel/fork.c")
        seconds = bench.time(f"section commit apply {name} -m edit")
        bench.check_arrived(line, f"home/sources/{name}/kernel/fork.c")
        return seconds

    trials = {"many": partial(commit, "many"), "two records": partial(commit, "few")}
    compare(f"commit with {records:,} grant records", 41, trials)


def scoped_reads(bench: Bench) -> None:
    tree = bench.trees.small()
    scopes = " ".join(f"--scope '{part.name}/**'" for part in tree.path.iterdir())
    bench.create("fs", tree)
    for n in range(1, MEMBERS + 1):
        bench.sh(f"section fs grant fs m{n} --role reader {scopes} --scope 'own{n}/*.md'")
    bench.sh(f"section room set fs all $(seq -f m%g {MEMBERS}); mkdir bound; bindfs {tree.path} bound")
    matches = bench.sh(f"grep -rl kmalloc {tree.path} | wc -l")
    grep = partial(grep_all, bench, expected=matches)

    def first(agent: str, root: str) -> float:
        bench.sh(
            f"section --as {agent} fs attach fs {root}; section fs detach {root}; section --as {agent} fs attach fs {root}"
        )
        return grep(root)

    trials = {"scoped": partial(first, "m1", "scoped"), "unscoped": partial(first, "alice", "whole")}
    compare(f"first grep in a scoped mount, {tree.label}", 5, trials)
    trials = {"scoped": partial(grep, "scoped"), "unscoped": partial(grep, "whole")}
    compare(f"warm grep in a scoped mount, {tree.label}", 9, trials)
    bench.sh("section --as m2 fs attach fs room --room all")
    trials = {"room": partial(grep, "room"), "bindfs": partial(grep, "bound")}
    compare(f"grep in a room of {MEMBERS}, {tree.label}", 5, trials)
