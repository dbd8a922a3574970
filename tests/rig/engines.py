"""What a container engine makes of its arguments. No engine runs here.

Docker's own command reads Docker's arguments, and tells a made-up daemon what it wants. Podman's
are read as its manual describes them. The container is a made-up machine with only those devices.
"""

import argparse
import json
import subprocess
import threading
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, HTTPServer

from rig import supplies


@dataclass
class Container:
    uuids: list[str]  # What is asked of NVIDIA's toolkit.
    nodes: list[str]
    groups: list[str]
    env: dict[str, str]

    def host(self, machine, on):
        """`machine` as the container sees it. `on` is the fixture."""
        host = on(replace(machine, nvidia=self._nvidia(machine)))
        dev = host.folder / "root/dev"
        for node in [*dev.glob("dri/*"), *dev.glob("kfd")]:
            if f"/dev/{node.relative_to(dev)}" not in self.nodes:
                node.unlink()
        host.env |= self.env
        return host

    def _nvidia(self, machine):
        if machine.is_wsl and self.uuids:  # Its driver cannot leave a card out.
            return machine.nvidia
        given, card = [], None
        for device in machine.nvidia:
            card = device if device.uuid.startswith("GPU") else card
            given += [card, device] if device.uuid in self.uuids else []
        return list(dict.fromkeys(given))


def docker(arguments):
    requests = []

    class Daemon(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(200)
            self.send_header("OSType", "linux")
            self.end_headers()

        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(500)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Daemon) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        command = supplies.conda("docker-cli=29.5.2") / "bin/docker", "run", *arguments, "image"
        env = {"DOCKER_HOST": f"tcp://127.0.0.1:{server.server_port}", "HOME": "/nonexistent"}
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        server.shutdown()
    assert requests, result.stderr
    config, variables = requests[0]["HostConfig"], requests[0]["Env"] or ()
    return Container(
        [uuid for request in config["DeviceRequests"] or () for uuid in request["DeviceIDs"]],
        [device["PathOnHost"] for device in config["Devices"]],
        config["GroupAdd"] or [],
        dict(variable.split("=", 1) for variable in variables),
    )


def podman(arguments):
    parser = argparse.ArgumentParser()
    for option in ("--device", "--group-add", "--env"):
        parser.add_argument(option, action="append", default=[])
    given, kind = parser.parse_args(arguments), "nvidia.com/gpu="
    return Container(
        [name.removeprefix(kind) for name in given.device if name.startswith(kind)],
        [name for name in given.device if not name.startswith(kind)],
        given.group_add,
        dict(variable.split("=", 1) for variable in given.env),
    )
