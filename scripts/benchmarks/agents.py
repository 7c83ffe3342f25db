"""The ways to put an agent to work: `section run`, MCP and copy mode."""

import json
import subprocess
import time
from functools import partial
from pathlib import Path
from typing import Any

from .harness import Bench, Trial, compare, row
from .trees import Tree

RUNS = 50


def run(bench: Bench) -> None:
    small = bench.trees.small()
    bench.create("fs", small, "attached")
    trials = {"run": partial(bench.time, "section run fs -- true"), "`true` alone": partial(bench.time, "true")}
    compare(f"`section run -- true`, {small.label}", 15, trials)
    many_runs(bench)
    search(bench, small)
    for tree in bench.sizes():
        project(bench, tree, f"project{len(tree.files)}")


def many_runs(bench: Bench) -> None:
    words = ["section", "run", "fs", "--", "sh", "-c", "cat kernel/*.c > /dev/null; echo up; exec cat"]
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    runs = [
        subprocess.Popen(words, cwd=bench.dir, env=bench.env, stdin=pipe, stdout=pipe, stderr=quiet)
        for _ in range(RUNS)
    ]
    if not all(it.stdout and it.stdout.readline() == b"up\n" for it in runs):
        raise SystemExit("a run did not start")
    pids, held = [it.pid for it in runs], 0.0
    while pids:
        process = Path(f"/proc/{pids.pop()}")
        held += int((process / "smaps_rollup").read_text().split("\nPss:")[1].split()[0]) / 1024
        pids += [int(pid) for task in process.glob("task/*/children") for pid in task.read_text().split()]
    for it in runs:
        it.communicate()
    row(f"{RUNS} runs at once, with their daemons and sandboxes (PSS)", f"{held:.0f} MB")


def search(bench: Bench, tree: Tree) -> None:
    pattern, pipe = r"kmalloc_array\(\w+, sizeof", subprocess.PIPE
    lines = int(bench.sh(f"rg -uu -n '{pattern}' {tree.path} | wc -l"))
    with subprocess.Popen(["section", "mcp", "fs"], cwd=bench.dir, env=bench.env, stdin=pipe, stdout=pipe) as server:

        def ask(method: str, params: object) -> Any:
            assert server.stdin and server.stdout
            server.stdin.write(
                json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode() + b"\n"
            )
            server.stdin.flush()
            return json.loads(server.stdout.readline())["result"]

        def ours() -> float:
            began = time.perf_counter()
            found = ask("tools/call", {"name": "search", "arguments": {"pattern": pattern, "limit": 5000}})
            seconds = time.perf_counter() - began
            if found["content"][0]["text"].count("\n") != lines:
                raise SystemExit(f"search did not find ripgrep's {lines} lines")
            return seconds

        ask(
            "initialize",
            {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}},
        )
        trials: dict[str, Trial] = {
            "section": ours,
            "ripgrep": partial(bench.time, f"rg -uu -n '{pattern}' {tree.path}"),
        }
        compare(f"MCP search, mounted, {tree.label}", 9, trials)
        bench.sh("section fs detach attached")
        compare(f"MCP search, with no mount, {tree.label}", 9, trials)


def project(bench: Bench, tree: Tree, name: str) -> None:
    file = tree.files[len(tree.files) // 2]
    bench.git_repository(name, tree)
    bench.sh(f"section init {name}; sleep 1; git -C {name} status; section run ./{name} -- test -e .git/index")

    def add_worktree() -> float:
        seconds = bench.time(f"git -C {name} worktree add -q --detach ../worktree")
        bench.sh(f"git -C {name} worktree remove ../worktree")
        return seconds

    trials: dict[str, Trial] = {
        "section": partial(bench.time, f"section run ./{name} -- true"),
        "git worktree add": add_worktree,
    }
    compare(f"`section run -- true` in an `init` project, {tree.label}", 3, trials)

    attach = bench.time(f"section fs attach {name} plain --mode copy")
    row(f"attach in copy mode, {tree.label}", f"{attach * 1000:,.0f} ms")

    def status(root: str, command: str) -> float:
        bench.edit(f"{root}/{file}")
        return bench.time(command, expect=file)

    ours, git = partial(status, "plain", "section commit status plain"), partial(status, name, f"git -C {name} status")
    compare(f"status after an edit, in copy mode, {tree.label}", 15, {"section": ours, "git status": git})
    bench.sh(f"section fs detach plain; rm -rf plain {name}")
