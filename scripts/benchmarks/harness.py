"""Timing, reporting, and the scratch directory with its mounts."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

from .trees import Tree, Trees

Trial = Callable[[], float]
"""Does the work once, with any set-up, and gives the seconds that count."""


class Bench:
    def __init__(self, trees: Trees, quick: bool) -> None:
        self.trees, self.quick = trees, quick
        self.dir = Path(tempfile.mkdtemp(prefix="section-bench-"))
        self.env = {key: value for key, value in os.environ.items() if not key.startswith(("SECTION_", "GIT_"))}
        self.env |= {"SECTION_HOME": str(self.dir / "home"), "GIT_CONFIG_GLOBAL": str(self.dir / "gitconfig")}
        self.env |= {"JJ_CONFIG": "/dev/null", "JJ_USER": "bench", "JJ_EMAIL": "bench@localhost"}
        self.env |= {"LC_ALL": "C", "POSTGRES": os.environ["SECTION_TEST_POSTGRES"]}
        (self.dir / "gitconfig").write_text(
            "[user]\nname=bench\nemail=bench@localhost\n[gc]\nauto=0\n[init]\ndefaultBranch=main\n"
            "[receive]\ndenyCurrentBranch=updateInstead\n[safe]\ndirectory=*\n"
        )
        self.edits = 0
        self.sh("section agent login alice")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for line in reversed(Path("/proc/self/mounts").read_text().splitlines()):
            point = line.split()[1]
            if point.startswith(f"{self.dir}/"):
                subprocess.run(["umount", "-l", point], check=True, timeout=60)
        time.sleep(0.5)
        shutil.rmtree(self.dir, ignore_errors=True)

    def sizes(self) -> list[Tree]:
        return [self.trees.small()] if self.quick else [self.trees.small(), self.trees.linux()]

    def _run(self, words: list[str]) -> str:
        done = subprocess.run(words, cwd=self.dir, env=self.env, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise SystemExit(f"`{shlex.join(words)}` failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def sh(self, script: str) -> str:
        return self._run(["timeout", "1800", "bash", "-euo", "pipefail", "-c", script])

    def json(self, command: str) -> Any:
        return json.loads(self.sh(f"{command} --json"))

    def time(self, *commands: str, expect: str = "") -> float:
        """Runs each command with no shell around it, and checks that `expect` is in what they print."""
        began = time.perf_counter()
        said = "".join(self._run(shlex.split(command)) for command in commands)
        seconds = time.perf_counter() - began
        if expect not in said:
            raise SystemExit(f"{commands} did not print {expect!r}:\n{said[:2000]}")
        return seconds

    def edit(self, path: str) -> str:
        """Appends a line that no file has yet, and gives it."""
        self.edits += 1
        line = f"/* edit {self.edits} */\n"
        with open(self.dir / path, "a") as file:
            file.write(line)
        return line

    def check_arrived(self, line: str, path: str) -> None:
        if not (self.dir / path).read_text(errors="replace").endswith(line):
            raise SystemExit(f"{path} does not end with {line!r}")

    def create(self, name: str, tree: Tree, attach_at: str | None = None) -> None:
        self.sh(f"section fs create {name} --from {tree.path} --no-ignore")
        if attach_at:
            self.sh(f"section fs attach {name} {attach_at}")

    def git_repository(self, name: str, tree: Tree) -> None:
        self.sh(f"cp -a {tree.path} {name}; cd {name}; git init -q; git add -Af; git commit -qm import")

    def daemon_memory(self, root: str, field: str) -> float:
        for record in (self.dir / "home/agentfs/copies").glob("*/mount.json"):
            mount = json.loads(record.read_text())
            if mount["attached"] and mount["local_root"] == str(self.dir / root):
                return process_memory(int(record.with_name("daemon.pid").read_text()), field)
        raise SystemExit(f"{root} is not attached")


def process_memory(pid: int, field: str) -> float:
    """In MB: `VmRSS` is what it holds now, and `VmHWM` the most that it has held."""
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def medians(rounds: int, trials: Mapping[str, Trial]) -> dict[str, float]:
    """The trials take turns, so that a noisy moment falls on all of them alike."""
    os.sync()
    runs = [{name: trial() for name, trial in trials.items()} for _ in range(rounds)]
    return {name: statistics.median(run[name] for run in runs) for name in trials}


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms" if seconds < 0.1 else f"{seconds * 1000:,.0f} ms"


def row(work: str, ours: str, against: str = "", ratio: str = "") -> None:
    print(f"| {work} | {ours} | {against} | {ratio} |", flush=True)


def report(work: str, seconds: dict[str, float]) -> None:
    """The first entry is Section's; the others are what it is set against."""
    (_, ours), *others = seconds.items()
    ratios = (f"{ours / it:.2f}× the time" if ours > it / 1.1 else f"{it / ours:.1f}× faster" for _, it in others)
    row(work, duration(ours), "; ".join(f"{name} {duration(it)}" for name, it in others), "; ".join(ratios))


def compare(work: str, rounds: int, trials: Mapping[str, Trial]) -> None:
    report(work, medians(rounds, trials))
