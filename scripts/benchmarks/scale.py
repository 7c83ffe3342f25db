"""How the cost grows: made-up trees of up to a million small files, and one very wide directory."""

import os
from collections.abc import Callable
from functools import partial

from .harness import Bench, compare, duration, row
from .workflow import attach_and_read, commit

FILE = "0/0/0"


def make(bench: Bench, name: str, files: int, per_dir: int) -> None:
    for number in range(files):
        dir = bench.dir / f"seed/{number // per_dir // 100}/{number // per_dir % 100}"
        if number % per_dir == 0:
            dir.mkdir(parents=True)
        with open(f"{dir}/{number % per_dir}", "w") as file:
            file.write(f"{number}\n")
    os.sync()
    steps = [
        ("import", f"section fs create {name} --from seed", ""),
        ("verify", f"section fs verify {name}", f"{files} objects"),
        ("attach", f"section fs attach {name} {name}", ""),
        ("first listing of all", f"sh -c 'find {name} -type f -printf x | wc -c'", str(files)),
    ]
    for work, command, proof in steps:
        idle = bench.daemon_memory(name, "VmRSS") if "find" in command else 0
        seconds = bench.time(command, expect=proof)
        if work != "attach":
            row(
                f"{work}, {files:,} files, {per_dir:,} in a directory",
                duration(seconds),
                "",
                f"{seconds / files * 1e6:.0f} µs a file",
            )
    held = bench.daemon_memory(name, "VmRSS") - idle
    row(
        f"daemon that has listed those, beyond its {idle:.0f} MB",
        f"{held:.0f} MB",
        "",
        f"{held * 2**20 / files:.0f} bytes a file",
    )
    bench.sh("rm -rf seed")


def status(bench: Bench, name: str) -> float:
    bench.edit(f"{name}/{FILE}")
    return bench.time(f"section commit status {name}", expect=FILE)


def run(bench: Bench) -> None:
    shapes = {"few": (1000, 100), "many": (100_000, 100), "wide": (200_000, 200_000)}
    if not bench.quick:
        shapes["most"] = (1_000_000, 100)
    for name, (files, per_dir) in shapes.items():
        make(bench, name, files, per_dir)

    def apply(name: str) -> float:
        return commit(bench, FILE, name, f"home/sources/{name}", f"section commit apply {name} -m edit")

    trials: dict[str, Callable[[str], float]] = {
        "attach and first read": lambda name: attach_and_read(bench, name, FILE),
        "status": partial(status, bench),
        "commit": apply,
    }
    for name, (files, per_dir) in list(shapes.items())[1:]:
        for work, trial in trials.items():
            pair = {name: partial(trial, name), "1,000 files": partial(trial, "few")}
            compare(f"{work}, {files:,} files, {per_dir:,} in a directory", 15, pair)
