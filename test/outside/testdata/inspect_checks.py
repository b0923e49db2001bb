"""Runs Inspect's sandbox checks on a Compose file, and prints a line for each."""

import asyncio
import sys

from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.docker.docker import DockerSandboxEnvironment as Docker


async def main(compose_file):
    await Docker.task_init("checks", compose_file)
    sandboxes = await Docker.sample_init("checks", compose_file, {})
    try:
        print("kernel", (await sandboxes["default"].exec(["uname", "-r"])).stdout.strip())
        for name, check in vars(self_check).items():
            if name.startswith("test_"):
                try:
                    await check(sandboxes["default"])
                    print(name, "ok", flush=True)
                except Exception as error:
                    print(name, "FAILED", f"{error!r:.500}", flush=True)
    finally:
        await Docker.sample_cleanup("checks", compose_file, sandboxes, False)


asyncio.run(main(sys.argv[1]))
