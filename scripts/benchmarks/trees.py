"""Real source trees of three sizes, cut from Debian's linux-source."""

import os
import subprocess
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


class Trees:
    def __init__(self, home: Path) -> None:
        self.home = home

    def _tree(self, name: str, parts: list[str] | None) -> Tree:
        path, tar = self.home / name, self.home / f"{name}.tar"
        if not tar.exists():
            path.mkdir(parents=True, exist_ok=True)
            if parts is None:
                archive = max(Path("/usr/src").glob("linux-source-*.tar.xz"))
                subprocess.run(["tar", "xf", archive, "--strip-components=1", "-C", path], check=True)
            else:
                subprocess.run(["cp", "-a", *(self.linux().path / part for part in parts), path], check=True)
            subprocess.run(["tar", "cf", f"{tar}.part", "-C", path, "."], check=True)
            os.rename(f"{tar}.part", tar)
        files = (file for file in path.rglob("*") if file.is_file() and not file.is_symlink())
        return Tree(path, tar, sorted(str(file.relative_to(path)) for file in files))

    def tiny(self) -> Tree:
        return self._tree("tiny", ["kernel", "lib"])

    def small(self) -> Tree:
        return self._tree("small", ["include", "fs", "net", "kernel", "lib"])

    def linux(self) -> Tree:
        return self._tree("linux", None)
