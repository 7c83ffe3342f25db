"""Ordinary tools in a mount, beside the disk and fuse-overlayfs."""

from functools import partial

from .harness import Bench, compare, medians, report
from .trees import Tree

PLACES = {"section": "ours", "ext4": "disk", "fuse-overlayfs": "overlay"}


def grep_all(bench: Bench, root: str, expected: str) -> float:
    return bench.time(f"sh -c 'grep -rl kmalloc {root} | wc -l'", expect=expected)


def mount_all(bench: Bench, tree: Tree) -> None:
    bench.sh("mkdir -p overlay upper work")
    bench.sh(
        f"section fs attach fs{len(tree.files)} ours; fuse-overlayfs -o lowerdir=disk,upperdir=upper,workdir=work overlay"
    )


def unmount_all(bench: Bench) -> None:
    bench.sh("section fs detach ours; umount overlay")


def run(bench: Bench) -> None:
    for tree in bench.sizes():
        bench.create(f"fs{len(tree.files)}", tree)
        bench.sh(f"rm -rf disk; cp -a {tree.path} disk")
        matches = bench.sh("grep -rl kmalloc disk | wc -l")
        entries = bench.sh("find disk | wc -l")
        mount_all(bench, tree)

        def first_grep(root: str, tree: Tree = tree, matches: str = matches) -> float:
            unmount_all(bench)
            mount_all(bench, tree)
            return grep_all(bench, root, matches)

        def stat_all(root: str, entries: str = entries) -> float:
            return bench.time(f"sh -c \"find {root} -printf '%s\\n' | wc -l\"", expect=entries)

        fuse = {name: root for name, root in PLACES.items() if name != "ext4"}
        compare(f"first grep of all, {tree.label}", 3, {name: partial(first_grep, it) for name, it in fuse.items()})
        for root in PLACES.values():
            grep_all(bench, root, matches)
        compare(
            f"warm grep of all, {tree.label}", 7, {n: partial(grep_all, bench, it, matches) for n, it in PLACES.items()}
        )
        compare(f"warm stat of all, {tree.label}", 7, {name: partial(stat_all, root) for name, root in PLACES.items()})
        write(bench, tree)
        unmount_all(bench)


def write(bench: Bench, tree: Tree) -> None:
    # Apart from the overlay's lower layer, which must not change while it is mounted.
    places = PLACES | {"ext4": "."}

    def untar(root: str) -> float:
        bench.sh(f"mkdir {root}/new; sync")
        seconds = bench.time(f"tar xf {tree.tar} -C {root}/new")
        bench.sh(f"cmp {tree.path}/{tree.files[-1]} {root}/new/{tree.files[-1]}")
        return seconds

    trials = {}
    for name, root in places.items():
        trials[f"untar {name}"] = partial(untar, root)
        trials[f"rm {name}"] = partial(bench.time, f"rm -rf {root}/new")
    seconds = medians(3, trials)
    for step, work in [("untar", "untar"), ("rm", "`rm -rf`")]:
        report(f"{work}, {tree.label}", {name: seconds[f"{step} {name}"] for name in places})
