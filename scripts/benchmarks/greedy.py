"""A client that asks far too much of a service on loopback, until it is ended.

Usage: greedy.py PORT HOME INSTALLATION FS HEAD KIND...

HOME holds the installation's login. The FS has a long symlink `link` and a file `large`. Once a second, this prints how
many answers it has had.
"""

import asyncio
import json
import resource
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

LARGE_BYTES = 32 << 20


@dataclass
class Load:
    connections: int
    request: bytes
    reads_answers: bool = True


class Requests:
    def __init__(self, home: Path, installation: str, fs: str, head: str) -> None:
        self.installation, self.fs, self.head = installation, fs, head
        self.credential: str = json.loads((home / f"installations/{installation}.credential").read_text())["token"]
        self.login: str = json.loads((home / f"installations/{installation}.json").read_text())["token"]

    def post(self, route: str, body: object, token: str | None = None) -> bytes:
        text = json.dumps(body, separators=(",", ":")).encode() + b"\n"
        token = self.credential if token is None else token
        identity = f"Authorization: Bearer {token}\r\nSection-Installation: {self.installation}\r\n" if token else ""
        return f"POST /v1/{route} HTTP/1.1\r\nHost: h\r\n{identity}Content-Length: {len(text)}\r\n\r\n".encode() + text

    def rpc(self, method: str, params: object, token: str | None = None) -> bytes:
        return self.post("rpc", {"method": method, "params": params}, token)

    def lookup(self, times: int) -> bytes:
        return self.rpc("lookup", {"fs": self.fs, "commit": self.head, "paths": ["link"] * times})

    def download(self) -> bytes:
        whole = {"commit": self.head, "path": "large", "offset": 0, "len": LARGE_BYTES}
        return self.post("content", {"fs": self.fs, "ranges": [whole] * 100})

    def commit(self, paths: int) -> bytes:
        """It is parsed and checked in full, and then refused for its signature."""
        changes = [{"change": {"path": f"{n:07}", "old": None, "new": "dir"}, "content": None} for n in range(paths)]
        snapshot = {"manifest_path": "", "manifest_hash": "sha256:" + "0" * 64}
        ids = {"fs": self.fs, "commit": "cmt_" + "0" * 32, "base": self.head}
        rest = {"summary": "x", "rebase": True, "adopt": False, "signature": "0" * 128}
        return self.post("commit", ids | rest | {"snapshot": snapshot, "changes": changes})


def huge_replies(ask: Requests) -> list[Load]:
    log = {"fs": ask.fs, "path": "", "limit": 2**63}
    diff = {"fs": ask.fs, "from": None, "to": ask.head, "within": ""}
    lookups = [Load(8, ask.lookup(4_000_000)), Load(8, ask.lookup(500_000)), Load(32, ask.lookup(4000))]
    return [*lookups, Load(32, ask.rpc("log", log)), Load(32, ask.rpc("diff", diff))]


def unread(ask: Requests) -> list[Load]:
    watch = ask.post("events", {"fs": ask.fs, "after": 0})
    return [Load(512, ask.download(), False), Load(128, watch, False), Load(128, ask.lookup(4000), False)]


def strangers(ask: Requests) -> list[Load]:
    invented = {"name": "x", "invite": "x", "public_key": "0" * 64, "token_hash": "sha256:" + "0" * 64}
    return [
        Load(200, ask.rpc("list_fs", None, "")),
        Load(200, ask.rpc("issue_credential", None, "guess")),
        Load(200, ask.rpc("register", invented, "")),
        Load(200, b"GET /healthz HTTP/1.1\r\nHost: h\r\n\r\n"),
        Load(200, b"POST /v1/rpc HTTP/1.1\r\nHo", False),
    ]


def small_requests(ask: Requests) -> list[Load]:
    return [Load(64, ask.rpc("get_sight", ask.fs)), Load(64, ask.rpc("issue_credential", None, ask.login))]


def scans(ask: Requests) -> list[Load]:
    options = {"no_ignore": True, "include": [], "exclude": [], "withhold": [], "distrust": True}
    drift = ask.rpc("list_drift", {"fs": ask.fs, "options": options})
    return [Load(16, drift), Load(16, ask.rpc("verify", {"fs": ask.fs, "options": None}))]


KINDS: dict[str, Callable[[Requests], list[Load]]] = {
    "huge replies": huge_replies,
    "downloads": lambda ask: [Load(32, ask.download())],
    "unread replies": unread,
    "strangers": strangers,
    "small requests": small_requests,
    "scans": scans,
    "huge commits": lambda ask: [Load(4, ask.commit(150_000)), Load(4, ask.commit(800_000))],
}


class Client:
    def __init__(self, port: int) -> None:
        self.port = port
        self.answers: dict[str, int] = {}

    async def take_answer(self, reader: asyncio.StreamReader) -> None:
        head = await reader.readuntil(b"\r\n\r\n")
        status = head.split()[1].decode()
        self.answers[status] = self.answers.get(status, 0) + 1
        if b"content-length: " in head:
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            return
        while size := int(await reader.readline(), 16):
            await reader.readexactly(size + 2)
        await reader.readline()

    async def keep_asking(self, load: Load) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with socket.socket() as raw, suppress(OSError, EOFError, ValueError):
                raw.setblocking(False)
                await loop.sock_connect(raw, ("127.0.0.1", self.port))
                await loop.sock_sendall(raw, load.request)
                if not load.reads_answers:
                    await asyncio.sleep(30)
                    continue
                reader = asyncio.StreamReader(limit=1 << 20)
                with raw.dup() as incoming:
                    protocol = asyncio.StreamReaderProtocol(reader)
                    transport, _ = await loop.create_connection(lambda: protocol, sock=incoming)  # noqa: B023
                    try:
                        while True:
                            await self.take_answer(reader)
                            await loop.sock_sendall(raw, load.request)
                    finally:
                        transport.abort()
            await asyncio.sleep(0.01)

    async def run(self, loads: list[Load]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for load in loads:
                for _ in range(load.connections):
                    tasks.create_task(self.keep_asking(load))
            while True:
                await asyncio.sleep(1)
                print(json.dumps(self.answers), flush=True)


def main() -> None:
    port, home, installation, fs, head, *kinds = sys.argv[1:]
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    ask = Requests(Path(home), installation, fs, head)
    asyncio.run(Client(int(port)).run([load for kind in kinds or KINDS for load in KINDS[kind](ask)]))


if __name__ == "__main__":
    main()
