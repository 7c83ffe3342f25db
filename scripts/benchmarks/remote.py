"""A service on PostgreSQL and MinIO, beside rclone on the same MinIO."""

import json
import selectors
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

from .harness import Bench, compare, duration, process_memory, row
from .mount import grep_all

LATENCY = 0.020
WATCHERS = 200


class Remote:
    def __init__(self, bench: Bench, stack: ExitStack, on_s3: bool = True) -> None:
        self.bench, self.stack, self.on_s3, self.made = bench, stack, on_s3, 0
        self.minio = bench.env["RCLONE_CONFIG_MINIO_ENDPOINT"]
        self.service: subprocess.Popen[bytes] | None = None
        self.addr = "127.0.0.1:0"
        self.restart()
        self.point("near", self.addr)
        self.point("far", f"127.0.0.1:{self.delayed(self.addr)}")
        for name in ["near", "far"]:
            bench.sh(
                f"{self.section(name)} agent login {name} --invite $(sectiond --config service.toml invite {name})"
            )

    def spawn(self, words: list[str], **streams: Any) -> "subprocess.Popen[bytes]":
        process = subprocess.Popen(words, cwd=self.bench.dir, env=self.bench.env, **streams)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def delayed(self, address: str) -> int:
        words = [sys.executable, str(Path(__file__).with_name("network.py")), address.rsplit(":")[-1], str(LATENCY)]
        return int(output_of(self.spawn(words, stdout=subprocess.PIPE)).readline())

    def restart(self) -> None:
        """A new service has nothing cached."""
        if self.service:
            self.service.kill()
            self.service.wait()
        keys = (self.bench.env[f"RCLONE_CONFIG_MINIO_{key}"] for key in ["ACCESS_KEY_ID", "SECRET_ACCESS_KEY"])
        options = "access_key_id = '{}', secret_access_key = '{}'".format(*keys)
        bucket = f"bucket = 'section', prefix = '{self.bench.dir.name}', endpoint = '{self.minio}', {options}"
        provider, place = ("s3", bucket) if self.on_s3 else ("fs", "root = 'sources'")
        (self.bench.dir / "service.toml").write_text(
            f"[control_service]\ndatabase = '{self.bench.env['POSTGRES']}'\n[control_service.source_profiles.local]\n"
            f"provider = '{provider}'\ncreators = ['*']\noptions = {{ {place} }}"
        )
        log = self.bench.dir / "service.log"
        with log.open("w") as file:
            self.service = self.spawn(
                ["sectiond", "--config", "service.toml", "serve", "--addr", self.addr], stderr=file
            )
        while "\n" not in log.read_text():
            time.sleep(0.01)
        self.addr = json.loads(log.read_text().splitlines()[0])["addr"]

    def point(self, name: str, address: str) -> None:
        (self.bench.dir / f"{name}.toml").write_text(f"[control_service]\nendpoint = 'http://{address}'\n")

    def section(self, name: str = "near") -> str:
        return f"section --config {name}.toml"

    def key(self, name: str) -> str:
        return f"minio:section/{self.bench.dir.name}/{name}"

    def fresh(self, stem: str) -> str:
        self.made += 1
        return f"{stem}{self.made}"

    def read_ours(self, fs: str, config: str, read: "partial[float]") -> float:
        self.restart()
        seconds = self.bench.time(f"{self.section(config)} fs attach {fs} mounted") + read()
        self.bench.sh("section fs detach mounted")
        return seconds

    def read_rclone(self, fs: str, endpoint: str, read: "partial[float]") -> float:
        self.bench.sh("mkdir -p mounted")
        began = time.perf_counter()
        options = ["--read-only", "--no-modtime", "--exclude", "/.section/**"]
        source = self.key(fs).replace("minio:", f"minio,endpoint='{endpoint}':")
        mount = self.spawn(["rclone", "-q", "mount", source, "mounted", *options])
        while not (self.bench.dir / "mounted").is_mount():
            time.sleep(0.002)
        seconds = time.perf_counter() - began + read()
        self.bench.sh("umount mounted")
        mount.wait()
        return seconds


def output_of(process: "subprocess.Popen[bytes]") -> IO[bytes]:
    assert process.stdout
    return process.stdout


def run(bench: Bench) -> None:
    with ExitStack() as stack:
        remote = Remote(bench, stack)
        whole_tree(bench, remote)
        large_file(bench, remote)
        watchers(bench, remote)


def whole_tree(bench: Bench, remote: Remote) -> None:
    tree, section, names = bench.trees.small(), remote.section(), []

    def commit() -> float:
        names.append(name := remote.fresh("tree"))
        bench.sh(f"{section} fs create {name}; {section} fs attach {name} mounted; cp -a {tree.path}/. mounted")
        seconds = bench.time("section commit apply mounted -m all")
        bench.sh(f"section fs detach mounted; rclone -q check --size-only --one-way {tree.path} {remote.key(name)}")
        return seconds

    def copy() -> float:
        return bench.time(f"rclone -q copy --transfers 16 {tree.path} {remote.key(remote.fresh('copy'))}")

    compare(f"commit to S3, {tree.label}", 1 if bench.quick else 3, {"section": commit, "rclone copy": copy})

    fs = names[-1]
    bench.sh(f"{section} fs grant {fs} far --role reader")
    grep = partial(grep_all, bench, "mounted", bench.sh(f"grep -rl kmalloc {tree.path} | wc -l"))
    distances = {"": ("near", remote.minio)}
    if not bench.quick:
        distances[f", {duration(LATENCY)} away"] = ("far", f"http://127.0.0.1:{remote.delayed(remote.minio)}")
    for label, (config, endpoint) in distances.items():
        ours, theirs = partial(remote.read_ours, fs, config, grep), partial(remote.read_rclone, fs, endpoint, grep)
        compare(f"cold attach and read of {tree.label}{label}", 1, {"section": ours, "rclone mount": theirs})


def large_file(bench: Bench, remote: Remote) -> None:
    section = remote.section()
    bench.sh("mkdir large; head -c 64M /dev/urandom > block; for i in $(seq 16); do cat block; done > large/file")
    bench.sh(f"{section} fs create large --from large; {section} fs grant large far --role reader")
    bench.sh(f"{section} agent login plain --invite $(sectiond --config service.toml invite plain)")
    bench.sh(f"{section} fs grant large plain --role reader")
    read = partial(bench.time, "cksum mounted/file", expect=bench.sh("cksum < large/file").strip())
    rclone = partial(remote.read_rclone, "large", remote.minio, read)
    for label, agent in [("with `use-broker`", "near"), ("through the service", "plain")]:
        bench.env["SECTION_AGENT"] = agent
        compare(
            f"cold read of 1 GB, {label}",
            3,
            {"section": partial(remote.read_ours, "large", "near", read), "rclone mount": rclone},
        )
    del bench.env["SECTION_AGENT"]

    gigabytes = 1 if bench.quick else 5
    remote.restart()
    bench.sh(f"for i in $(seq {gigabytes * 16}); do cat block; done > large/file; echo more >> large/file")
    bench.sh(f"{section} fs create huge --from large; {section} fs grant huge plain --role reader")
    bench.sh(f"{section} --as plain fs attach huge mounted; cmp large/file mounted/file; section fs detach mounted")
    assert remote.service
    row(
        f"service's peak, with a {gigabytes} GB file going in and out",
        f"{process_memory(remote.service.pid, 'VmHWM'):.0f} MB",
    )


def watchers(bench: Bench, remote: Remote) -> None:
    section, commits = remote.section(), 30
    bench.sh(f"{section} fs create watched; {section} fs attach watched mounted")
    after = bench.json(f"{section} fs status watched")["events"]["last_seq"]
    waiting = selectors.DefaultSelector()
    for _ in range(WATCHERS):
        watcher = remote.spawn(
            [*section.split(), "watch", "watched", "--json", "--after", str(after)], stdout=subprocess.PIPE, bufsize=0
        )
        waiting.register(output_of(watcher), selectors.EVENT_READ)
    while f"section_watchers {WATCHERS}" not in bench.sh(f"curl -s --noproxy '*' {remote.addr}/metrics"):
        time.sleep(0.2)

    script = f"for i in $(seq {commits}); do sleep 0.3; echo $i > mounted/f; section commit apply mounted -m $i; done"
    remote.spawn(["bash", "-ec", script], stdout=subprocess.DEVNULL)
    heard: list[tuple[float, bytes]] = []
    while len(heard) < 2 * commits * WATCHERS:
        if not (ready := waiting.select(30)):
            raise SystemExit("events went missing")
        now = time.time()
        for key, _ in ready:
            heard += [(now, line) for line in key.fileobj.read(1 << 16).splitlines()]  # type: ignore[union-attr]
    delays = [at - json.loads(line)["created_at_ms"] / 1000 for at, line in heard]
    row(
        f"event to each of {WATCHERS} watchers",
        f"p99 {duration(statistics.quantiles(delays, n=100)[98])}, median {duration(statistics.median(delays))}",
    )
