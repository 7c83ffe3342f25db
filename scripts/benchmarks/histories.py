"""One history, kept three times over: by Section, by git and by restic."""

from collections.abc import Callable, Iterable
from pathlib import Path

from .harness import Bench, row

Sizes = dict[str, float]
"""Bytes, by who stores them. Section's come first."""


def apparent_size(dir: Path) -> int:
    return sum(file.lstat().st_size for file in dir.rglob("*") if not file.is_dir())


def stored_bytes(bench: Bench, fs: str) -> int:
    bench.sh(f"section fs gc {fs}")
    return apparent_size(bench.dir / f"home/sources/{fs}/.section")


def amount(size: float) -> str:
    for unit, scale in [("MB", 1e6), ("kB", 1e3)]:
        if abs(size) >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size:.0f} B"


def report_sizes(work: str, sizes: Sizes) -> None:
    (_, ours), *others = sizes.items()
    ratios = (f"{ours / it:,.2f}× the bytes" if it > 0 else "no ratio" for _, it in others)
    row(work, amount(ours), "; ".join(f"{name} {amount(it)}" for name, it in others), "; ".join(ratios))


class Stores:
    """Section's working copy is at `name`. Git and restic share the directory `plain`, and keep their stores outside it."""

    def __init__(self, bench: Bench, name: str, fill: str) -> None:
        """`fill` is a script that makes the first version in the current directory."""
        self.bench, self.name, self.plain = bench, name, f"{name}-plain"
        self.is_git_packed = False
        self.source = f"home/sources/{name}"
        self.git = f"git -C {self.plain} --git-dir ../{name}.git --work-tree ."
        self.restic = f"env -C {self.plain} RESTIC_PASSWORD=bench restic -q --no-cache -r ../{name}.restic"
        # Making a repository spends seconds on its key, so one is made and then copied.
        if not (bench.dir / "empty.restic").exists():
            bench.sh("RESTIC_PASSWORD=bench restic -q --no-cache -r empty.restic init")
        bench.sh(f"cp -a empty.restic {name}.restic; mkdir {self.plain}; (cd {self.plain}; {fill}); sync")

    def start(self, git_options: str = "") -> dict[str, float]:
        """Imports the first version and attaches it. Gives the seconds that each import took."""
        self.git = f"{self.git} {git_options}"
        imports = {
            "section": [f"section fs create {self.name} --from {self.plain} --no-ignore"],
            "git init, add, commit": [f"{self.git} init -q", f"{self.git} add -Af", f"{self.git} commit -qm import"],
            "restic backup": [f"{self.restic} backup ."],
        }
        seconds = {}
        for who, commands in imports.items():
            seconds[who] = self.bench.time(*commands)
            self.bench.sh("sync")
        self.bench.sh(f"section fs attach {self.name} {self.name}")
        return seconds

    def sizes(self) -> Sizes:
        """Git's index is left out, since it belongs to the working directory."""
        if not self.is_git_packed:
            self.bench.sh(f"{self.git} gc -q --prune=now")
            self.is_git_packed = True
        return {
            "section": stored_bytes(self.bench, self.name),
            "git": apparent_size(self.bench.dir / f"{self.name}.git/objects"),
            "restic": apparent_size(self.bench.dir / f"{self.name}.restic"),
        }

    def commit_peers(self) -> None:
        self.is_git_packed = False
        self.bench.sh(f"{self.restic} backup . & {self.git} add -Af; {self.git} commit -qm change; wait $!")

    def commit(self, script: str) -> None:
        """Runs the script in both directories. Section and git each refuse a commit that changes nothing."""
        self.bench.sh(f"(cd {self.name}; {script}); (cd {self.plain}; {script})")
        self.bench.sh(f"section commit apply {self.name} -m change")
        self.commit_peers()

    def growth(self, work: Callable[[], None]) -> Sizes:
        before = self.sizes()
        work()
        return {who: size - before[who] for who, size in self.sizes().items()}

    def added_by(self, scripts: Iterable[str]) -> Sizes:
        """Makes one commit of each script, and gives the bytes that they added together."""

        def commit_all() -> None:
            for script in scripts:
                self.commit(script)

        return self.growth(commit_all)

    def finish(self) -> None:
        """Checks that Section and its peers were given the same."""
        self.bench.sh(f"diff -r --no-dereference -x .section {self.plain} {self.source}; section fs detach {self.name}")
