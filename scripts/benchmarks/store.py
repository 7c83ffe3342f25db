"""What history costs to keep, beside git and restic: the bytes that a change adds, and the time that goes with them."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from .harness import Bench, compare, report, row
from .histories import Stores, amount, report_sizes, stored_bytes
from .remote import Remote, output_of
from .trees import Tree
from .workflow import attach_and_read, commit

WIDE, NARROW = 200_000, 100
PIECE = 1000
"""The bytes that are put into a large file."""


def run(bench: Bench) -> None:
    imported(bench, "crates", bench.trees.crates()).finish()
    tree = bench.trees.small()
    small = imported(bench, "small", tree)
    small_changes(small, tree)
    small.finish()
    wide_directory(bench)
    with ExitStack() as stack:
        LargeFile(bench, stack).measure()
    database(bench)
    deleted_path(bench)


def imported(bench: Bench, name: str, tree: Tree) -> Stores:
    stores = Stores(bench, name, f"cp -a {shlex.quote(str(tree.path))}/. .")
    report(f"import of {name}, {tree.label}", stores.start())
    report_sizes(f"stored after the import of {name}", stores.sizes())
    return stores


def spread(files: list[str], count: int) -> list[str]:
    return files[:: len(files) // count][:count]


def small_changes(stores: Stores, tree: Tree) -> None:
    sources = [file for file in tree.files if file.endswith(".c")]
    edits = [f"echo '/* one more line */' >> {file}" for file in spread(sources, 10)]
    means = {who: size / len(edits) for who, size in stores.added_by(edits).items()}
    report_sizes(f"added by a one-line commit, mean of {len(edits)}", means)
    report_sizes("added by renaming a file", stores.added_by([f"mv {sources[1]} {sources[1]}.renamed"]))
    report_sizes("added by renaming a directory", stores.added_by(["mv include headers"]))
    report_sizes("added by a chmod", stores.added_by([f"chmod +x {sources[2]}"]))

    # The files are written anew, as a switch of branch does, so only their content says that they were here before.
    files = " ".join(spread(sources[3:], 100))
    stores.bench.sh(f"tar cf earlier.tar -C {stores.plain} {files}")
    stores.commit(f"sed -i '1i /* another branch */' {files}")
    report_sizes("added by switching 100 files back", stores.added_by(["tar xmf ../earlier.tar"]))


def wide_directory(bench: Bench) -> None:
    """The peer is a small directory. Git and restic would take minutes over the large one."""
    file, commits = f"dir/{NARROW // 2:06}", 10
    label, peer = f"{WIDE:,} in its directory", f"{NARROW} in its directory"
    for name, entries in [("wide", WIDE), ("narrow", NARROW)]:
        # The files are made in the mount, since a second copy on the disk would take minutes to delete.
        bench.sh(f"section fs create {name}; section fs attach {name} {name}; mkdir {name}/dir")
        bench.sh(f"seq {entries} | split -l 1 -a 6 -d - {name}/dir/; section commit apply {name} -m fill")
        bench.sh(f"section fs detach {name}; section fs attach {name} {name}")
    names = {label: "wide", peer: "narrow"}

    def apply(name: str) -> float:
        return commit(bench, file, name, f"home/sources/{name}", f"section commit apply {name} -m edit")

    before = {name: stored_bytes(bench, name) for name in names.values()}
    compare(f"one-line commit, {label}", commits, {who: partial(apply, name) for who, name in names.items()})
    added = {who: (stored_bytes(bench, name) - before[name]) / commits for who, name in names.items()}
    report_sizes(f"added by a one-line commit, {label}", added)
    reads = {who: partial(attach_and_read, bench, name, file) for who, name in names.items()}
    compare(f"attach and first read, {label}", 5, reads)
    bench.sh("section fs detach wide; section fs detach narrow")


class LargeFile:
    """One file of random bytes, in an FS of this machine and in one of a service."""

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        self.bench, self.size = bench, 128 * 10**6 if bench.quick else 10**9
        self.stores = Stores(bench, "big", f"head -c {self.size} /dev/urandom > file")
        self.plain = bench.dir / self.stores.plain / "file"
        # Random bytes do not shrink, and git would spend minutes finding that out, or copying a pack that is final.
        self.stores.start("-c core.compression=0 -c gc.bigPackThreshold=900m")

        remote = Remote(bench, stack, on_s3=False)
        words = [sys.executable, str(Path(__file__).with_name("network.py")), remote.addr.rsplit(":")[-1], "0"]
        self.proxy = remote.spawn(words, stdout=subprocess.PIPE)
        remote.point("counted", f"127.0.0.1:{int(output_of(self.proxy).readline())}")
        near, counted = remote.section(), remote.section("counted")
        bench.sh(f"{counted} agent login counted --invite $(sectiond --config service.toml invite counted)")
        bench.sh(f"{near} fs create big --from {self.stores.plain}; {near} fs grant big counted --role writer")
        bench.sh(f"{counted} fs attach big served")

    def measure(self) -> None:
        for verb, offset in [("appended to", self.size), ("inserted in", self.size // 2)]:
            label = f"1 kB {verb} {amount(self.size)}"
            # A new daemon has cached nothing, and its peak is this change's alone.
            self.bench.sh("section fs detach big; section fs attach big big")
            report_sizes(f"added by {label}", self.stores.growth(partial(self.commit_here, label, offset)))
            before = self.sent()
            self.write("served/file", offset)
            self.bench.sh(f"section commit apply served -m change; cmp {self.plain} sources/big/file")
            row(f"sent to a service, {label}", amount(self.sent() - before))
        self.bench.sh("section fs detach served")
        self.stores.finish()

    def sent(self) -> int:
        self.proxy.send_signal(signal.SIGUSR1)
        return int(output_of(self.proxy).readline())

    def insert_in_plain(self, offset: int) -> float:
        """Gives the seconds that the first `write` took."""
        with self.plain.open("r+b", buffering=0) as file, (self.bench.dir / "rest").open("w+b") as rest:
            file.seek(offset)
            shutil.copyfileobj(file, rest)
            seconds = timed_write(file.fileno(), os.urandom(PIECE), offset)
            file.seek(offset + PIECE)
            rest.seek(0)
            shutil.copyfileobj(rest, file)
        return seconds

    def write(self, path: str, offset: int) -> float:
        """Makes the file equal the plain one, in place and from `offset` on. Gives the seconds of the first `write`."""
        with self.plain.open("rb") as wanted, (self.bench.dir / path).open("r+b") as file:
            wanted.seek(offset)
            seconds = timed_write(file.fileno(), wanted.read(PIECE), offset)
            file.seek(offset + PIECE)
            shutil.copyfileobj(wanted, file, 1 << 20)
        return seconds

    def commit_here(self, label: str, offset: int) -> None:
        bench, on_disk = self.bench, self.insert_in_plain(offset)
        bench.sh("sync")
        first = self.write("big/file", offset)
        row(f"first write, {label}", f"{first * 1000:,.2f} ms", f"the disk {on_disk * 1000:,.2f} ms")

        bench.sh("sync")
        seconds = {"section": bench.time("section commit apply big -m change")}
        bench.sh(f"cmp {self.plain} {self.stores.source}/file; sync")
        copying = bench.time(f"cp --reflink=never {self.plain} copy")
        bench.sh("rm copy rest")
        for hasher in ["sha256sum", "openssl dgst -sha256"]:
            seconds[f"cp and {hasher}"] = copying + bench.time(f"{hasher} {self.plain}")
        report(f"commit, {label}", seconds)
        row(f"daemon's peak, {label}", f"{bench.daemon_memory('big', 'VmHWM'):.0f} MB")
        self.stores.commit_peers()


def timed_write(file: int, data: bytes, offset: int) -> float:
    began = time.perf_counter()
    written = os.pwrite(file, data, offset)
    seconds = time.perf_counter() - began
    if written != len(data):
        raise SystemExit(f"only {written} of {len(data)} bytes were written")
    return seconds


def database(bench: Bench) -> None:
    rows, commits = 100_000, 20
    fill = (
        "CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT);"
        f"INSERT INTO notes SELECT value, hex(sha3(value, 384)) || 'note' FROM generate_series(1, {rows})"
    )
    stores = Stores(bench, "database", f'sqlite3 notes.db "{fill}"')
    stores.start()
    size = amount((bench.dir / stores.plain / "notes.db").stat().st_size)
    updates = (f"UPDATE notes SET body = lower(body) WHERE id = {id}" for id in range(1, rows, rows // commits))
    added = stores.added_by(f"sqlite3 notes.db '{update}'" for update in updates)
    report_sizes(f"added by {commits} one-row commits of an SQLite file of {size}", added)
    stores.finish()


def deleted_path(bench: Bench) -> None:
    """The later commits are in the directory that held the path, so its parent's history is no short cut."""
    bench.sh("section fs create history; section fs attach history history; git init -q history-git")

    def commit_each(numbers: range, script: str, message: str) -> None:
        savers = {"history": "section commit apply", "history-git": "git add -A; git commit -q"}
        for dir, save in savers.items():
            bench.sh(f"cd {dir}; for i in {' '.join(map(str, numbers))}; do {script}; {save} -m {message}; done")

    commit_each(range(1), "mkdir dir; echo gone > dir/gone; echo kept > dir/kept", "created")
    commit_each(range(1), "rm dir/gone", "deleted")
    logs = {
        "section": partial(bench.time, "env -C history section log dir/gone", expect="created"),
        "git log": partial(bench.time, "env -C history-git git log -- dir/gone", expect="created"),
    }
    for numbers in [range(50), range(50, 1000)]:
        commit_each(numbers, "echo $i > dir/kept", "later")
        bench.sh("section fs gc history; git -C history-git gc -q")
        compare(f"log of a deleted path, {numbers.stop:,} commits later", 11, logs)
    bench.sh("section fs detach history")
