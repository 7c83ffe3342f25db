"""One agent's commits and logins, while another asks far too much of the same service."""

import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from .greedy import KINDS, LARGE_BYTES
from .harness import Bench, duration, process_memory, row
from .remote import Remote, output_of

COMMITS = 30


def run(bench: Bench) -> None:
    with ExitStack() as stack:
        remote = Remote(bench, stack, on_s3=False)
        modest, greedy = remote.section("near"), remote.section("greedy")
        remote.point("greedy", remote.addr)
        tree = bench.trees.small()
        bench.sh(
            f"cp -a {tree.path} seed; ln -s $(printf '%04000d' 0) seed/link; head -c {LARGE_BYTES} /dev/urandom > seed/large;"
            f"{greedy} agent login greedy --invite $(sectiond --config service.toml invite greedy)"
        )
        modest, greedy = f"{modest} --as near", f"{greedy} --as greedy"
        bench.sh(
            f"{modest} fs create shared --from seed --no-ignore; {modest} fs attach shared modest;"
            f"{modest} fs grant shared greedy --role writer; {greedy} fs attach shared greedy"
        )
        status = bench.json(f"{greedy} fs status shared")
        installation = bench.json(f"{greedy} agent identify")["agent"]["installation_id"]
        target = [
            remote.addr.split(":")[1],
            "home",
            installation,
            status["fs"]["fs_id"],
            status["fs"]["head_commit_id"],
        ]
        ask_too_much = [sys.executable, str(Path(__file__).with_name("greedy.py")), *target]

        def commits() -> list[float]:
            seconds = []
            for _ in range(COMMITS):
                time.sleep(0.2)
                line = bench.edit(f"modest/{tree.files[0]}")
                seconds.append(bench.time(f"{modest} commit apply modest -m edit --sync"))
                bench.check_arrived(line, f"sources/shared/{tree.files[0]}")
            return seconds

        def beside(label: str, words: list[str], until: str = "") -> None:
            remote.restart()
            bench.sh(f"{greedy} fs list")
            usual = statistics.median(commits())
            other = remote.spawn(words, stdout=subprocess.PIPE, start_new_session=True)
            for _ in range(3):
                output_of(other).readline()
            seconds = commits()
            while not (bench.dir / until).exists() and other.poll() is None:
                seconds += commits()
            if other.poll() is not None:
                raise SystemExit(f"the load of {label} ended early")
            os.killpg(other.pid, signal.SIGKILL)
            assert remote.service
            peak = process_memory(remote.service.pid, "VmHWM")
            middle, slow = statistics.median(seconds), statistics.quantiles(seconds, n=10)[-1]
            ours = f"{duration(middle)} (90th percentile {duration(slow)}), peak {peak:.0f} MB"
            row(f"a commit beside {label}", ours, f"alone {duration(usual)}", f"{middle / usual:.2f}× the time")

        for kind in KINDS:
            beside(kind, [*ask_too_much, kind])
        beside("all of those", ask_too_much)
        commit_again = f"echo $((++n)) > greedy/mine; {greedy} commit apply greedy -m again --sync"
        beside("commits to the same FS", ["bash", "-ec", f"while true; do {commit_again} > /dev/null; echo $n; done"])
        bench.sh("mkdir many; cd many; for d in $(seq 140); do mkdir $d; (cd $d; seq 1000 | split -l 1 -a 3); done")
        imports = f"echo; echo; echo; while true; do {greedy} fs create many$((++n)) --from many > /dev/null; done"
        beside("imports of 140,000 files", ["bash", "-ec", imports], until="sources/many2")
