"""How the cost grows: made-up trees of up to a million small files, and one very wide directory."""

import os
import resource
from collections.abc import Callable
from functools import partial

from .harness import Bench, compare, duration, row
from .memory import report_listed
from .workflow import attach_and_read, commit

FILE = "0/0/0"


def time_and_disk_read(bench: Bench, command: str, proof: str) -> tuple[float, float]:
    """In seconds and MB."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    seconds = bench.time(command, expect=proof)
    return seconds, (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before) / 2048


def make(bench: Bench, name: str, files: int, per_dir: int) -> None:
    for number in range(files):
        dir = bench.dir / f"seed/{number // per_dir // 100}/{number // per_dir % 100}"
        if number % per_dir == 0:
            dir.mkdir(parents=True)
        with open(f"{dir}/{number % per_dir}", "w") as file:
            file.write(f"{number}\n")
    os.sync()
    label = f"{files:,} files, {per_dir:,} in a directory"

    def measure(work: str, command: str, proof: str = "", tries: int = 1) -> None:
        """A million files can outgrow the page cache, so what came from the disk is shown too."""
        seconds, read = min(time_and_disk_read(bench, command, proof) for _ in range(tries))
        row(f"{work}, {label}", duration(seconds), f"{read:,.0f} MB read", f"{seconds / files * 1e6:.0f} µs a file")

    measure("import", f"section fs create {name} --from seed")
    measure("verify, the best of three", f"section fs verify {name}", f"{files} objects", tries=3)
    bench.sh(f"section fs attach {name} {name}")
    idle = bench.daemon_memory(name, "VmRSS")
    measure("first listing of all", f"sh -c 'find {name} -type f -printf x | wc -c'", str(files))
    report_listed(bench, name, idle, files)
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
