"""How long an unrelated call waits while a mount does something slow, and how fast it merges."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from .harness import Bench, compare, duration, row
from .remote import Remote


def worst_wait(bench: Bench, root: str, work: str, script: str) -> None:
    """Runs `script`, and meanwhile looks up names that the kernel has never seen, so that each reaches the daemon."""
    waits = []
    bench.sh(f"ls {root}; sync")
    with ThreadPoolExecutor(1) as pool:
        began, running = time.perf_counter(), pool.submit(bench.sh, script)
        while not running.done():
            name = bench.dir / root / f"absent-{time.time_ns()}"
            asked = time.perf_counter()
            os.path.lexists(name)
            waits.append(time.perf_counter() - asked)
            time.sleep(0.001)
        running.result()
    seconds = time.perf_counter() - began
    row(f"worst uncached `stat` during {work}", duration(max(waits)), f"the work took {duration(seconds)}")


def run(bench: Bench) -> None:
    tree = bench.trees.small()
    bench.sh(f"cp -a {tree.path} seed; head -c 512M /dev/urandom > seed/large")
    bench.sh("mkdir seed/wide; cd seed/wide; seq 100000 | xargs touch")
    local_work(bench, len(tree.files))
    merges(bench)
    with ExitStack() as stack:
        remote = Remote(bench, stack, on_s3=False)
        bench.sh(f"rm -r seed/wide; {remote.section()} --as near fs create served --from seed --no-ignore")
        bench.sh(f"{remote.section()} --as near fs attach served served")
        worst_wait(bench, "served", "a first grep through a service", "grep -rl kmalloc served/fs")
        assert remote.service
        remote.service.send_signal(signal.SIGSTOP)
        waiting = "(echo more >> served/large || true) & (ls -R served/net || true); wait"
        worst_wait(bench, "served", "an append and a listing that a silent service never answers", waiting)


def local_work(bench: Bench, files: int) -> None:
    bench.sh("section fs create p --from seed --no-ignore; section fs attach p A; section agent login bob")
    bench.sh("section fs grant p bob --role writer; section --as bob fs attach p B")
    worst_wait(bench, "A", "the first listing of 100,000 entries", "ls -f A/wide")
    worst_wait(bench, "A", "the first write to a file of 512 MiB", "echo more >> A/large")
    bench.sh(f"mkdir A/new; tar xf {bench.trees.small().tar} -C A/new; find A/new -name .gitignore -delete")
    worst_wait(bench, "A", f"a status of {files:,} new files", "section commit status A")
    worst_wait(bench, "A", "their commit", "section commit apply A -m new")
    bench.sh("section fs sync B")
    edit = "find {}/fs -name '*.c' | xargs sed -i '{}'"
    bench.sh(edit.format("A", "1i theirs") + "; section commit apply A -m theirs; " + edit.format("B", "$a ours"))
    merged = int(bench.sh("find B/fs -name '*.c' | wc -l"))
    worst_wait(bench, "B", f"a sync that merges {merged:,} files", "section fs sync B")


def merges(bench: Bench) -> None:
    """Each side keeps a share of the lines of real source files, and takes the rest from other files."""
    tree, choose = bench.trees.small(), random.Random(1)
    sources = [tree.path / file for file in tree.files if file.startswith("fs/") and file.endswith(".c")]
    lines = [line for file in sources[:600] for line in file.read_bytes().splitlines(keepends=True)]
    bench.sh("section fs create m; section fs grant m bob --role writer")
    bench.sh("section fs attach m theirs; section --as bob fs attach m ours; mkdir plain")

    for work, count, kept in [("rewrote", 5000, 0.0), ("edited", 5000, 0.98), ("rewrote half of", 100_000, 0.5)]:
        names = [f"{count}-{kept}-{n}" for n in range(5)]
        for name in names:
            start = choose.randrange(len(lines) - count)
            old = lines[start : start + count]
            (bench.dir / f"plain/{name}.old").write_bytes(b"".join(old))
            for side in ["ours", "theirs"]:
                new = (line if choose.random() < kept else choose.choice(lines) for line in old)
                (bench.dir / f"plain/{name}.{side}").write_bytes(b"".join(new))

        def section(names: list[str] = names) -> float:
            put = "for name in " + " ".join(names) + "; do cp plain/$name.{} {}/$name; done"
            bench.sh(put.format("old", "theirs") + "; section commit apply theirs -m old; section fs sync ours")
            bench.sh(put.format("theirs", "theirs") + "; section commit apply theirs -m new")
            bench.sh(put.format("ours", "ours"))
            seconds = bench.time("section fs sync ours", expect="the same lines")
            bench.sh("section fs resolve ours --take theirs; cd ours; section restore .")
            return seconds

        def git(names: list[str] = names) -> float:
            merge = "git merge-file -p $name.ours $name.old $name.theirs"
            script = f"cd plain; for name in {' '.join(names)}; do {merge}; done | grep ======= | tail -1"
            return bench.time(f"sh -c '{script}'", expect="=======")

        size = (bench.dir / f"plain/{names[0]}.old").stat().st_size // 1000
        label = f"sync of five files of {size:,} kB that both sides {work}"
        compare(label, 3, {"section": section, "git merge-file": git})
