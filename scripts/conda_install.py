"""Installs one package from conda-forge into a directory, on a machine that needs no conda."""

import asyncio
import os
import sys
from pathlib import Path

from rattler import Gateway, VirtualPackage, install, solve


async def main(package: str, prefix: Path, cache: Path) -> None:
    records = await solve(
        ["conda-forge"],
        [package],
        gateway=Gateway(cache_dir=cache / "repodata"),
        virtual_packages=VirtualPackage.detect(),
        # A channel can name others to be searched with it.
        channel_relations="disabled",
    )
    await install(records, target_prefix=prefix, cache_dir=cache / "packages", show_progress=False)


asyncio.run(main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
# The library's threads outlive its calls, and now and then abort an interpreter that shuts down around them.
os._exit(0)
