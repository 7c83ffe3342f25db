"""Ordinary tools in a mount, beside the disk and the other FUSE filesystems."""

from collections.abc import Callable
from functools import partial

from .harness import Bench, Trial, compare, medians, report
from .trees import Tree

MOUNTS = {
    "section": "section fs attach {fs} section",
    "fuse-overlayfs": "fuse-overlayfs -o lowerdir=ext4,upperdir=upper,workdir=work fuse-overlayfs",
    "bindfs": "bindfs bound bindfs",
    "rclone": "rclone -q mount --daemon --links --vfs-cache-mode writes --cache-dir cache remote rclone",
}


class Places:
    """The same tree in each place, in a directory of that place's name."""

    def __init__(self, bench: Bench, tree: Tree, peers: list[str]) -> None:
        self.bench, self.fs = bench, f"fs{len(tree.files)}"
        self.names = ["section", "ext4", *peers]
        bench.create(self.fs, tree)
        bench.sh(f"rm -rf ext4 upper work bound remote; mkdir -p upper work {' '.join(MOUNTS)}")
        for dir in ["ext4"] + [dir for peer, dir in [("bindfs", "bound"), ("rclone", "remote")] if peer in peers]:
            bench.sh(f"cp -al {tree.path} {dir} 2> /dev/null || {{ rm -rf {dir}; cp -a {tree.path} {dir}; }}")
        self.mounted = [name for name in self.names if name in MOUNTS]
        for name in self.mounted:
            self.mount(name)

    def mount(self, name: str) -> None:
        self.bench.sh(MOUNTS[name].format(fs=self.fs) + " &> mount.log")

    def unmount(self, name: str) -> None:
        self.bench.sh("section fs detach section" if name == "section" else f"umount {name}")

    def writable(self) -> dict[str, str]:
        """The overlay's lower layer must not change while it is mounted, so the disk is written beside it."""
        return {name: "." if name == "ext4" else name for name in self.names}

    def close(self) -> None:
        for name in self.mounted:
            self.unmount(name)


def grep_all(bench: Bench, root: str, expected: str, word: str = "kmalloc") -> float:
    return bench.time(f"sh -c 'grep -rl {word} {root} | wc -l'", expect=expected)


def run(bench: Bench) -> None:
    # On more than the smallest tree, only the fastest peer is waited for.
    plan = [(bench.trees.small(), ["fuse-overlayfs", "bindfs", "rclone"]), (bench.trees.crates(), ["fuse-overlayfs"])]
    for tree, peers in plan + [(tree, ["fuse-overlayfs"]) for tree in bench.sizes()[1:]]:
        places = Places(bench, tree, peers)
        read(bench, tree, places)
        write(bench, tree, places)
        if "bindfs" in peers:
            large_files(bench, places)
        places.close()


def read(bench: Bench, tree: Tree, places: Places) -> None:
    matches, entries = bench.sh("grep -rl alloc ext4 | wc -l"), bench.sh("find ext4 | wc -l")
    grep = partial(grep_all, bench, expected=matches, word="alloc")

    def first_grep(name: str) -> float:
        places.unmount(name)
        places.mount(name)
        return grep(name)

    def stat_all(root: str) -> float:
        return bench.time(f"sh -c \"find {root} -printf '%s\\n' | wc -l\"", expect=entries)

    compare(f"first grep of all, {tree.label}", tree.rounds, {it: partial(first_grep, it) for it in places.mounted})
    warm: dict[str, Callable[[str], float]] = {"grep": grep, "stat": stat_all}
    for work, trial in warm.items():
        compare(
            f"warm {work} of all, {tree.label}", 3, {it: partial(warmed, partial(trial, it)) for it in places.names}
        )


def warmed(trial: Trial) -> float:
    """The page cache may have been reclaimed while the others had their turn."""
    trial()
    return trial()


def write(bench: Bench, tree: Tree, places: Places) -> None:
    def untar(root: str) -> float:
        bench.sh(f"mkdir {root}/new; sync")
        seconds = bench.time(f"tar xf {tree.tar} -C {root}/new")
        bench.sh(f"cmp '{tree.path}/{tree.files[-1]}' '{root}/new/{tree.files[-1]}'")
        return seconds

    # rclone's mount cannot hold what tar asks for: owners, modes and links.
    roots = {name: root for name, root in places.writable().items() if name != "rclone"}
    trials = {}
    for name, root in roots.items():
        trials[f"untar {name}"] = partial(untar, root)
        trials[f"rm {name}"] = partial(bench.time, f"rm -rf {root}/new")
    seconds = medians(tree.rounds, trials)
    for step, work in [("untar", "untar"), ("rm", "`rm -rf`")]:
        report(f"{work}, {tree.label}", {name: seconds[f"{step} {name}"] for name in roots})


def large_files(bench: Bench, places: Places) -> None:
    bench.sh("head -c 256M /dev/urandom > random")

    def copy(root: str, size: str, options: str) -> float:
        bench.sh(f"rm -f {root}/large; sync")
        # A virtual machine is slow to touch memory that has lain free, so each trial starts with some that has not.
        bytearray(1 << 30)
        seconds = bench.time(f"dd if=random of={root}/large count={size} iflag=count_bytes status=none {options}")
        bench.sh(f"cmp -n {size} random {root}/large")
        return seconds

    roots = places.writable()
    compare("64 MiB in 4 KiB writes", 3, {name: partial(copy, it, "64M", "bs=4k") for name, it in roots.items()})
    trials = {name: partial(copy, it, "256M", "bs=1M conv=fsync") for name, it in roots.items()}
    compare("256 MiB in 1 MiB writes, with fsync", 3, trials)
    trials = {name: partial(bench.time, f"dd if={it}/large of=/dev/null bs=1M") for name, it in roots.items()}
    compare("warm read of 256 MiB", 5, {name: partial(warmed, trial) for name, trial in trials.items()})
