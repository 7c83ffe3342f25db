"""Real source trees: three sizes cut from Debian's linux-source, and one of another kind that nothing was tuned on."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Tree:
    path: Path
    tar: Path
    files: list[str]

    @property
    def label(self) -> str:
        return f"{len(self.files):,} files"

    @property
    def rounds(self) -> int:
        """For work that takes seconds."""
        return 3 if len(self.files) < 50_000 else 1


class Trees:
    def __init__(self, home: Path) -> None:
        self.home = home

    def _tree(self, name: str, fill: Callable[[Path], list[str | Path]]) -> Tree:
        path, tar = self.home / name, self.home / f"{name}.tar"
        if not tar.exists():
            path.mkdir(parents=True, exist_ok=True)
            subprocess.run(fill(path), check=True, stdout=subprocess.DEVNULL)
            subprocess.run(["tar", "cf", f"{tar}.part", "-C", path, "."], check=True)
            os.rename(f"{tar}.part", tar)
        files = (file for file in path.rglob("*") if file.is_file() and not file.is_symlink())
        return Tree(path, tar, sorted(str(file.relative_to(path)) for file in files))

    def _part(self, name: str, parts: list[str]) -> Tree:
        return self._tree(name, lambda path: ["cp", "-a", *(self.linux().path / part for part in parts), path])

    def tiny(self) -> Tree:
        return self._part("tiny", ["kernel", "lib"])

    def small(self) -> Tree:
        return self._part("small", ["include", "fs", "net", "kernel", "lib"])

    def linux(self) -> Tree:
        archive = max(Path("/usr/src").glob("linux-source-*.tar.xz"))
        return self._tree("linux", lambda path: ["tar", "xf", archive, "--strip-components=1", "-C", path])

    def crates(self) -> Tree:
        """The sources of all that Section depends on."""
        return self._tree("crates", lambda path: ["cargo", "vendor", "-q", "--locked", path])
