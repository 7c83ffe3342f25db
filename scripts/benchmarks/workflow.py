"""Import, attach, status, commit and watch, beside git and jj."""

import json
import statistics
import subprocess
import time
from functools import partial

from .harness import Bench, compare, duration, row
from .trees import Tree

IGNORED = 100_000


def run(bench: Bench) -> None:
    for tree in [bench.trees.crates(), *bench.sizes()]:
        measure(bench, tree, f"fs{len(tree.files)}")
    watch(bench)


def commit(bench: Bench, file: str, root: str, shared: str, *commands: str) -> float:
    line = bench.edit(f"{root}/{file}")
    # What the last trial left unwritten would otherwise be paid for by this one's first fsync.
    bench.sh("sync")
    seconds = bench.time(*commands)
    bench.check_arrived(line, f"{shared}/{file}")
    return seconds


def attach_and_read(bench: Bench, name: str, file: str) -> float:
    agent = f"new{bench.edits}"
    bench.edits += 1
    bench.sh(f"section agent login {agent}; section fs grant {name} {agent} --role writer; sync")
    seconds = bench.time(f"section --as {agent} fs attach {name} fresh", f"wc fresh/{file}")
    bench.sh("section fs detach fresh")
    return seconds


def measure(bench: Bench, tree: Tree, name: str) -> None:
    file = next(it for it in tree.files[len(tree.files) // 2 :] if it.endswith((".c", ".h", ".rs")))
    origin, clone, copy = f"{name}-origin", f"{name}-clone", f"{name}-copy"
    bench.sh(f"cp -a {tree.path} {clone}; git init -q {clone}; git init -q {origin}; sync")
    git, jj = f"git -C {clone}", "jj --quiet -R jj"
    imports = {
        "section": lambda: bench.time(f"section fs create {name} --from {tree.path} --no-ignore"),
        "git add, commit, push": lambda: bench.time(
            f"{git} add -Af", f"{git} commit -qm import", f"{git} push -qu ../{origin} main"
        ),
    }
    compare(f"import, {tree.label}", 1, imports)
    bench.sh(f"jj --quiet git init --git-repo {clone} jj")

    def add_workspace(add: str, remove: str) -> float:
        seconds = bench.time(add, f"wc other/{file}")
        bench.sh(remove)
        return seconds

    attaches = {
        "section": partial(attach_and_read, bench, name, file),
        "git worktree add": partial(
            add_workspace, f"{git} worktree add -q --detach ../other", f"{git} worktree remove ../other"
        ),
        "jj workspace add": partial(
            add_workspace, f"{jj} workspace add other", f"{jj} workspace forget other; rm -rf other"
        ),
    }
    compare(f"attach and first read, {tree.label}", tree.rounds, attaches)

    bench.sh(f"section fs attach {name} {copy}; sleep 1; {git} status; {jj} status")
    for root in [copy, clone, "jj"]:
        bench.edit(f"{root}/{file}")
    commands = {
        "section": f"section commit status {copy}",
        "git status": f"{git} status",
        "jj status": "jj -R jj status",
    }
    statuses = {who: partial(bench.time, command, expect=file) for who, command in commands.items()}
    compare(f"status, {tree.label}", 21, statuses)
    commits = {
        "section": partial(commit, bench, file, copy, f"home/sources/{name}", f"section commit apply {copy} -m edit"),
        "git commit, push": partial(commit, bench, file, clone, origin, f"{git} commit -qam edit", f"{git} push -q"),
        "jj commit, with no push": partial(commit, bench, file, "jj", "jj", f"{jj} commit -m edit"),
    }
    compare(f"durable one-file commit, {tree.label}", 11, commits)

    if tree == bench.trees.small():
        for root in [copy, clone, "jj"]:
            bench.edit(f"{root}/{file}")
            bench.sh(f"cd {root}; echo /out/ >> .gitignore; mkdir out; cd out; seq {IGNORED} | xargs touch")
        compare(f"status, {tree.label} and {IGNORED:,} ignored", 21, statuses)
    bench.sh(f"section fs detach {copy}; rm -rf {origin} {clone} jj")


def watch(bench: Bench) -> None:
    """From the event's time, which is taken before it is made durable and is rounded down to a millisecond."""
    commits, pipe = 300, subprocess.PIPE
    bench.sh("section fs create watched; section fs attach watched watched; sync")
    after = bench.json("section fs status watched")["events"]["last_seq"]
    words = ["section", "watch", "watched", "--json", "--after", str(after)]
    script = f"sleep 0.5; for i in $(seq {commits}); do echo $i > watched/f; section commit apply watched -m $i; done"
    with subprocess.Popen(words, cwd=bench.dir, env=bench.env, stdout=pipe) as watcher:
        assert watcher.stdout
        with subprocess.Popen(["bash", "-ec", script], cwd=bench.dir, env=bench.env, stdout=subprocess.DEVNULL):
            heard = [(watcher.stdout.readline(), time.time()) for _ in range(2 * commits)]
        watcher.kill()
    delays = [at - json.loads(line)["created_at_ms"] / 1000 for line, at in heard if b"commit.accepted" in line]
    row(
        "commit to watcher",
        f"p99 {duration(statistics.quantiles(delays, n=100)[98])}, median {duration(statistics.median(delays))}",
    )
