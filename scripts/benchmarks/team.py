"""Many agents on one project: concurrent commits, sync and init, beside git."""

import os
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from .harness import Bench, compare, medians, report, row
from .trees import Tree


def run(bench: Bench) -> None:
    for agents, each in [(8, 10), (32, 2)]:
        commit_at_once(bench, bench.trees.small(), agents, each)
    for tree in [bench.trees.tiny(), bench.sizes()[-1]]:
        sync(bench, tree, f"sync{len(tree.files)}")
    for tree in bench.sizes():
        init(bench, tree)


def commit_at_once(bench: Bench, tree: Tree, agents: int, each: int) -> None:
    name = f"team{agents}"
    bench.create(name, tree)
    bench.git_repository("seed", tree)
    bench.sh("git clone -q --bare seed origin")
    for n in range(agents):
        bench.sh(f"section agent login a{n}; section fs grant {name} a{n} --role writer")
        bench.sh(f"section --as a{n} fs attach {name} {name}-{n}; git clone -q origin git{n}")

    def together(prefix: str, step: str) -> float:
        file = [tree.files[n * len(tree.files) // agents] for n in range(agents)]
        scripts = [
            f"cd {prefix}{n}; for i in $(seq {each}); do echo $i >> {file[n]}; {step}; done" for n in range(agents)
        ]
        began = time.perf_counter()
        with ThreadPoolExecutor(agents) as pool:
            list(pool.map(bench.sh, scripts))
        return time.perf_counter() - began

    git = "git commit -qam edit; until git pull -q --rebase && git push -q; do :; done"
    seconds = medians(
        1,
        {
            "section": partial(together, f"{name}-", "section commit apply -m edit --sync"),
            "git pull --rebase, push": partial(together, "git", git),
        },
    )
    counts = (
        len(bench.json(f"section log --fs {name}")["commits"]),
        int(bench.sh("git -C origin rev-list --count main")),
    )
    if set(counts) != {each * agents + 1}:
        raise SystemExit(f"commits went missing: {counts}")
    report(f"{agents} agents, {each} commits each, none failed, {tree.label}", seconds)
    bench.sh("rm -rf seed origin git[0-9]*")


def sync(bench: Bench, tree: Tree, name: str) -> None:
    file = tree.files[len(tree.files) // 2]
    bench.create(name, tree, f"{name}-a")
    bench.sh(f"section fs grant {name} a0 --role reader; section --as a0 fs attach {name} {name}-b")
    bench.git_repository("git-a", tree)
    bench.sh(f"git clone -q git-a git-b; find {name}-b -printf %s; sleep 1; git -C git-b status")

    def trial(prefix: str, publish: str, fetch: str) -> float:
        line = bench.edit(f"{prefix}-a/{file}")
        bench.sh(publish)
        seconds = bench.time(fetch)
        bench.check_arrived(line, f"{prefix}-b/{file}")
        return seconds

    compare(
        f"sync of one file, {tree.label}",
        15,
        {
            "section": partial(trial, name, f"section commit apply {name}-a -m edit", f"section fs sync {name}-b"),
            "git pull": partial(trial, "git", "git -C git-a commit -qam edit", "git -C git-b pull -q"),
        },
    )
    bench.sh("rm -rf git-a git-b")


def init(bench: Bench, tree: Tree) -> None:
    peaks = []

    def ours() -> float:
        project = f"project{bench.edits}"
        bench.edits += 1
        bench.sh(f"cp -a {tree.path} {project}; sync")
        began = time.perf_counter()
        words = shlex.split(f"section init {bench.dir / project} --no-ignore")
        quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        _, status, usage = os.wait4(os.posix_spawnp(words[0], words, bench.env, file_actions=quiet), 0)
        seconds = time.perf_counter() - began
        if status != 0 or bench.json(f"section fs drift ./{project}")["paths"]:
            raise SystemExit("init failed")
        peaks.append(usage.ru_maxrss / 1024)
        return seconds

    def git() -> float:
        bench.sh(f"rm -rf fresh; cp -a {tree.path} fresh; git init -q fresh; sync")
        return bench.time("git -C fresh add -Af", "git -C fresh commit -qm import")

    compare(f"init, {tree.label}", 1 if len(tree.files) > 50_000 else 3, {"section": ours, "git add, commit": git})
    row(f"init's peak memory, {tree.label}", f"{max(peaks):.0f} MB")
