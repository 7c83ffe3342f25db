"""Import, attach, status and commit, beside git."""

from functools import partial

from .harness import Bench, compare
from .trees import Tree


def run(bench: Bench) -> None:
    for tree in bench.sizes():
        measure(bench, tree, f"fs{len(tree.files)}")
    if not bench.quick:
        across_sizes(bench)


def commit(bench: Bench, file: str, root: str, shared: str, *commands: str) -> float:
    line = bench.edit(f"{root}/{file}")
    seconds = bench.time(*commands)
    bench.check_arrived(line, f"{shared}/{file}")
    return seconds


def across_sizes(bench: Bench) -> None:
    """Apart from git, whose writes a later `fsync` may have to wait for."""
    trials = {}
    for tree in reversed(bench.sizes()):
        name = f"fs{len(tree.files)}"
        bench.sh(f"section fs attach {name} {name}")
        apply = f"section commit apply {name} -m edit"
        trials[tree.label] = partial(commit, bench, "kernel/fork.c", name, f"home/sources/{name}", apply)
    compare(f"durable one-file commit, {bench.sizes()[-1].label}", 31, trials)


def measure(bench: Bench, tree: Tree, name: str) -> None:
    file = tree.files[len(tree.files) // 2]
    origin, clone, copy = f"{name}-origin", f"{name}-clone", f"{name}-copy"
    bench.sh(f"cp -a {tree.path} {clone}; git init -q {clone}; git init -q {origin}")
    git = f"git -C {clone}"
    compare(
        f"import, {tree.label}",
        1,
        {
            "section": lambda: bench.time(f"section fs create {name} --from {tree.path} --no-ignore"),
            "git add, commit, push": lambda: bench.time(
                f"{git} add -Af", f"{git} commit -qm import", f"{git} push -qu ../{origin} main"
            ),
        },
    )

    def attach() -> float:
        agent = f"new{bench.edits}"
        bench.edits += 1
        bench.sh(f"section agent login {agent}; section fs grant {name} {agent} --role writer; sync")
        seconds = bench.time(f"section --as {agent} fs attach {name} fresh", f"wc fresh/{file}")
        bench.sh("section fs detach fresh")
        return seconds

    def add_worktree() -> float:
        seconds = bench.time(f"{git} worktree add -q --detach ../fresh-git", f"wc fresh-git/{file}")
        bench.sh(f"{git} worktree remove ../fresh-git")
        return seconds

    compare(f"attach and first read, {tree.label}", 5, {"section": attach, "git worktree add": add_worktree})

    bench.sh(f"section fs attach {name} {copy}; sleep 1; {git} status")
    bench.edit(f"{copy}/{file}")
    bench.edit(f"{clone}/{file}")
    compare(
        f"status, {tree.label}",
        31,
        {
            "section": lambda: bench.time(f"section commit status {copy}", expect=file),
            "git status": lambda: bench.time(f"{git} status", expect=file),
        },
    )

    compare(
        f"durable one-file commit, {tree.label}",
        15,
        {
            "section": lambda: commit(
                bench, file, copy, f"home/sources/{name}", f"section commit apply {copy} -m edit"
            ),
            "git commit, push": lambda: commit(bench, file, clone, origin, f"{git} commit -qam edit", f"{git} push -q"),
        },
    )
    bench.sh(f"section fs detach {copy}; rm -rf {origin} {clone}")
