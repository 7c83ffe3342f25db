"""git, npm and cargo at work in a mount. The packages are fetched once, before the timing."""

from functools import partial

from .harness import Bench, compare
from .mount import Places

PACKAGES = "typescript@5.4.5 eslint@8.57.0 express@4.19.2"
CRATES = "regex@1 serde_json@1"


def run(bench: Bench) -> None:
    tree = bench.trees.small()
    places = Places(bench, bench.trees.tiny(), ["fuse-overlayfs"])
    bench.git_repository("origin", tree)
    bench.sh(f"git -C origin gc -q; mkdir node; cd node; echo {{}} > package.json; npm install --no-audit {PACKAGES}")
    bench.sh("cd node; npm ci --no-audit; rm -r node_modules")
    bench.sh(f"cargo new -q --vcs none rust; cd rust; cargo add -q {CRATES}; cargo fetch -q")

    def timed(root: str, prepare: str, command: str, proof: str) -> float:
        bench.sh(f"rm -rf {root}/job; {prepare.format(f'{root}/job')}; sync")
        seconds = bench.time(f"sh -c 'cd {root}/job && {command}'")
        bench.sh(f"cd {root}/job; {proof}")
        return seconds

    jobs = [
        ("`npm ci`", "cp -r node {}", "npm ci --prefer-offline --no-audit", "node_modules/.bin/tsc --version"),
        ("`cargo build`", "cp -r rust {}", "cargo build --offline --target-dir target", "target/debug/rust"),
        (
            f"`git clone`, {tree.label}",
            "mkdir {}",
            f"git clone -q --no-local {bench.dir}/origin .",
            "test -s kernel/fork.c",
        ),
    ]
    roots = places.writable()
    for work, *steps in jobs:
        compare(work, 3, {name: partial(timed, root, *steps) for name, root in roots.items()})

    for root in roots.values():
        bench.sh(f"sleep 1; git -C {root}/job status; touch {root}/job/added")
    trials = {name: partial(bench.time, f"git -C {it}/job status", expect="added") for name, it in roots.items()}
    compare(f"warm `git status`, {tree.label}", 15, trials)
    places.close()
