"""What the daemon holds, idle and at work."""

import time

from .harness import Bench, duration, row


def report_listed(bench: Bench, root: str, idle: float, inodes: int) -> None:
    held = bench.daemon_memory(root, "VmRSS")
    row("daemon that has listed them all", f"{held:.0f} MB", "", f"{(held - idle) * 2**20 / inodes:.0f} bytes an inode")


def run(bench: Bench) -> None:
    tree = bench.sizes()[-1]
    bench.create("fs", tree, "copy")
    bench.sh(f"cat copy/{tree.files[0]}")
    time.sleep(2)
    idle = bench.daemon_memory("copy", "VmRSS")
    row(f"idle daemon, {tree.label}", f"{idle:.0f} MB")
    report_listed(bench, "copy", idle, len(bench.sh("find copy -printf x")))

    gigabytes = 1 if bench.quick else 5
    bench.sh("section fs create large; section fs attach large big")
    bench.sh(f"head -c 64M /dev/urandom > block; for i in $(seq {gigabytes * 16}); do cat block; done > big/file")
    seconds = bench.time("section commit apply big -m large")
    bench.sh("cmp big/file home/sources/large/file")
    peak = bench.daemon_memory("big", "VmHWM")
    row(f"daemon's peak, writing and committing a {gigabytes} GB file", f"{peak:.0f} MB, {duration(seconds)}")
