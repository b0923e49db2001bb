"""Starts SWE-ReX's Docker deployment of an image, with further flags, and uses it."""

import asyncio
import json
import sys

from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, Command, CreateBashSessionRequest, WriteFileRequest


async def main(image, *flags):
    deployment = DockerDeployment(image=image, pull="never", docker_args=list(flags), startup_timeout=900)
    await deployment.start()
    try:
        runtime = deployment.runtime
        await runtime.write_file(WriteFileRequest(path="/tmp/given", content="written"))
        command = await runtime.execute(Command(command=["cat", "/tmp/given"]))
        await runtime.create_session(CreateBashSessionRequest(startup_timeout=120))
        await runtime.run_in_session(BashAction(command="cd /.csbx"))
        session = await runtime.run_in_session(BashAction(command="./run echo $PWD"))
        with open("result.json", "w") as result:
            json.dump({"command": command.stdout, "session": session.output.strip()}, result)
    finally:
        await deployment.stop()


asyncio.run(main(*sys.argv[1:]))
