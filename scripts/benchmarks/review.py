"""Proposals beside direct commits, and the console's pages on a large FS with a long history."""

import json
import subprocess
import time
import urllib.request
from functools import partial
from typing import Any

from .harness import Bench, compare, duration, medians, report, row
from .workflow import commit

FILE = "kernel/fork.c"
PROPOSED_FILES = 5000


def run(bench: Bench) -> None:
    tree, commits = bench.sizes()[-1], 1000 if bench.quick else 20_000
    bench.create("fs", tree, "copy")
    bench.sh("section rules set fs --approvals 0")
    propose_and_merge(bench)
    bench.sh(f"cd copy; for i in $(seq {commits}); do echo $i > README; section commit apply -m c$i; done")
    bench.sh("section fs create short; section fs attach short short; cd short")
    bench.sh("cd short; for i in $(seq 100); do echo $i > f; section commit apply -m c$i; done")
    logs = {
        f"{n} commits": partial(bench.time, f"section log --fs {fs} -n 20", expect=f"c{n - 19}")
        for fs, n in [("fs", commits), ("short", 100)]
    }
    compare(f"`log -n 20` at {commits:,} commits", 31, logs)
    console(bench, f"{tree.label} and {commits:,} commits")
    for command, proof in [("verify", "All of it verifies"), ("gc", "Freed")]:
        row(f"`fs {command}` of that FS", duration(bench.time(f"section fs {command} fs", expect=proof)))


def propose_and_merge(bench: Bench) -> None:
    lines = []

    def propose() -> float:
        lines.append(bench.edit(f"copy/{FILE}"))
        return bench.time("section commit propose copy -m edit", expect=FILE)

    def merge() -> float:
        seconds = bench.time(
            f"section proposal merge fs {bench.json('section proposal list fs')['proposals'][0]['proposal_id']}"
        )
        bench.check_arrived(lines[-1], f"home/sources/fs/{FILE}")
        bench.sh("section fs sync copy")
        return seconds

    direct = partial(commit, bench, FILE, "copy", "home/sources/fs", "section commit apply copy -m edit")
    seconds = medians(31, {"propose": propose, "merge": merge, "commit": direct})
    for step in ["propose", "merge"]:
        report(f"{step} one file", {step: seconds[step], "a direct commit": seconds["commit"]})


def console(bench: Bench, label: str) -> None:
    bench.sh(
        f"cd copy; find kernel fs net include -name '*.[ch]' | sed -n 1,{PROPOSED_FILES}p | xargs sed -i '1i /* x */'"
    )
    proposal = bench.json("section commit propose copy -m many")["proposal"]
    bench.sh("echo moved > copy/README; section commit apply copy -m moved --only README")
    change = {"between": [proposal["base_commit_id"], proposal["proposal_id"].replace("prp_", "cmt_")]}
    last = bench.json("section fs status fs")["events"]["last_seq"]
    pages: dict[str, list[dict[str, Any]]] = {
        "timeline": [{"ask": "overview"}, {"ask": "events", "before": last + 1}],
        "commits": [{"ask": "commits"}],
        "largest directory": [{"ask": "browse", "commit": "HEAD~500", "path": "include/linux", "skip": 0}],
        "file": [{"ask": "browse", "commit": "HEAD", "path": FILE, "skip": 0}],
        "access": [{"ask": "access"}],
        "proposals": [{"ask": "proposals", "all": True}],
        f"a proposal of {PROPOSED_FILES:,} files": [
            {"ask": "proposal", "id": proposal["proposal_id"]},
            {"ask": "changes", "of": change, "skip": 0},
            {"ask": "patch", "of": change, "path": proposal["paths"][0]["path"]},
        ],
    }
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(["section", "web", "fs", "--json"], env=bench.env, stdout=subprocess.PIPE) as server:
        assert server.stdout
        address, token = json.loads(server.stdout.readline())["url"].split("?token=")

        def load(requests: list[dict[str, Any]]) -> float:
            began = time.perf_counter()
            for body in requests:
                request = urllib.request.Request(
                    f"{address}api", json.dumps(body).encode(), {"Authorization": f"Bearer {token}"}
                )
                if not json.load(opener.open(request, timeout=60))["result"]:
                    raise SystemExit(f"{body} gave nothing")
            return time.perf_counter() - began

        try:
            for page, seconds in medians(7, {page: partial(load, it) for page, it in pages.items()}).items():
                row(f"console at {label}: {page}", duration(seconds))
        finally:
            server.kill()
