"""A proxy on loopback that adds a fixed time to each round trip.

It prints its port, and at each SIGUSR1 the number of bytes that its clients have sent.
"""

import asyncio
import signal
import sys
from collections import Counter

relayed: Counter[str] = Counter()


async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, delay: float, sender: str) -> None:
    """Each piece is held back by itself, so the delay does not limit the throughput."""
    loop = asyncio.get_running_loop()
    pieces: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(256)

    async def deliver() -> None:
        while (piece := await pieces.get())[1]:
            await asyncio.sleep(max(0.0, piece[0] - loop.time()))
            writer.write(piece[1])
            await writer.drain()

    delivering = asyncio.create_task(deliver())
    try:
        while data := await reader.read(1 << 20):
            relayed[sender] += len(data)
            await pieces.put((loop.time() + delay, data))
        await pieces.put((0, b""))
        await delivering
    except ConnectionError:
        delivering.cancel()
    finally:
        writer.close()


async def serve(port: int, delay: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        await asyncio.gather(relay(reader, far_writer, delay, "client"), relay(far_reader, writer, 0, "server"))

    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, lambda: print(relayed["client"], flush=True))
    server = await asyncio.start_server(connect, "127.0.0.1", 0, limit=1 << 20)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1]), float(sys.argv[2])))
