"""Starts the given MCP server with the official client. Each line of input is a call, and each of output its answer."""

import asyncio
import json
import os
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


async def main():
    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as client:
        await client.initialize()
        print(json.dumps([tool.name for tool in (await client.list_tools()).tools]), flush=True)
        while line := await asyncio.to_thread(sys.stdin.readline):
            answer = await client.call_tool(*json.loads(line))
            print(answer.model_dump_json(by_alias=True), flush=True)


asyncio.run(main())
