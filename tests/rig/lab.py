"""Made-up servers with a real sshd each, on a network that reaches nothing else."""

import contextlib
import copy
import os
import signal
import subprocess
import time

from rig import supplies
from rig.host import Host
from rig.machines import Machine

CLIENT = "10.0.0.1"
_NOBODY = "02:00:00:00:00:99"  # A link-layer address that no interface has.

# ssh finds its files by the password file, and not by HOME.
_MAKE_THE_NETWORK = f"""
mount -t tmpfs none /run
mkdir /run/sshd
{{ echo "root:x:0:0::$1:/bin/sh"; echo sshd:x:990:65534::/run/sshd:/bin/false
  grep -v -e ^root: -e ^sshd: /etc/passwd; }} >/run/passwd
mount --no-mtab --bind /run/passwd /etc/passwd
ip link set lo up
ip address add {CLIENT}/32 dev lo
echo 1 >/proc/sys/net/ipv4/ip_forward
echo ready
read -r line
"""
_PLUG_IN = f"""
name=$1 address=$2
ip netns add $name
ip link add to-$name type veth peer name eth0 netns $name
ip link set to-$name up
ip route add $address dev to-$name src {CLIENT}
ip -n $name -batch - <<END
link set lo up
link set eth0 up
address add $address/32 dev eth0
route add {CLIENT} dev eth0
route add 10.0.0.0/24 via {CLIENT}
END
"""


class Lab:
    """`client` is a host with no GPU, whose ssh reaches each of `servers` by its name.

    `down` refuses connections, and `silent1` to `silent3` drop every packet.
    """

    def __init__(self, folder):
        self._sshd = supplies.sshd()
        self._folder = folder
        self._addresses = {}
        self.servers = {}
        (ssh := folder / "home/.ssh").mkdir(parents=True)
        self.known_hosts, self.config = ssh / "known_hosts", ssh / "config"
        self._host_key, self._user_key = folder / "host-key", ssh / "id_ed25519"
        for key in (self._host_key, self._user_key):
            subprocess.run(["ssh-keygen", "-q", "-N", "", "-t", "ed25519", "-f", key], check=True)
        self._network = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-ec", _MAKE_THE_NETWORK, "sh", ssh.parent],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._network.stdout.readline() == b"ready\n"
        self.client = self.on_the_network(Host(Machine(), folder / "client"))
        self.client.env["HOME"] = str(ssh.parent)
        self.configure("down", "HostName 127.0.0.1")
        self._plug_in("void")
        self.drop_packets("void")
        for number in (1, 2, 3):
            self.configure(f"silent{number}", f"HostName {self._addresses['void']}")

    def on_the_network(self, host, server=None):
        """That host, with its processes beside the client or on a server's own network."""
        inside = copy.copy(host)
        inside._prefix = ["nsenter", f"--target={self._network.pid}", "--net", "--mount"]
        inside._prefix += ["sh", "-c", 'cd "$0" && exec "$@"', host.folder]
        inside._prefix += ["ip", "netns", "exec", server] if server else []
        return inside

    def add(self, name, machine, *, env=None, sshd_options=(), hiding=()):
        """A server, and the host that runs its local users' jobs. It lacks the folders `hiding`."""
        self.servers[name] = host = Host(machine, self._folder / name)
        address = self._plug_in(name)
        variables = {k: v for k, v in host.env.items() if os.environ.get(k) != v and k != "PATH"}
        variables |= {"SERVER": name, **(env or {})}
        options = [
            *sshd_options,
            f"ListenAddress {address}",
            f"HostKey {self._host_key}",
            f"AuthorizedKeysFile {self._user_key}.pub",
            *("PidFile none", "StrictModes no", "UsePAM no", "PasswordAuthentication no"),
            "SetEnv " + " ".join(f'"{k}={v}"' for k, v in variables.items()),
        ]
        config = host.folder / host.script("\n".join(options), "sshd_config")
        hide = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec "$@"'
        log = host.folder / "sshd.log"
        sshd = self.on_the_network(host, name).start(
            "sh", "-ec", hide, "sh", *hiding, "--", *self._sshd, "-D", "-f", config, "-E", log
        )
        while not (log.exists() and "Server listening" in log.read_text()):
            assert sshd.poll() is None, sshd.stderr.read()
            time.sleep(0.005)
        self.configure(name, f"HostName {address}")
        with self.known_hosts.open("a") as file:
            file.write(f"{address} {self._host_key.with_suffix('.pub').read_text()}")
        return host

    def address_of(self, server):
        return self._addresses[server]

    def configure(self, pattern, *options):
        """Add to the user's own ssh configuration."""
        with self.config.open("a") as file:
            file.write("\n  ".join([f"Host {pattern}", *options]) + "\n")

    def drop_packets(self, server):
        """Both ways, and with no word to either end."""
        wrong = "lladdr", _NOBODY, "nud", "permanent", "dev"
        self.client.run("ip", "neigh", "replace", self._addresses[server], *wrong, f"to-{server}")
        self.client.run("ip", "-n", server, "neigh", "replace", CLIENT, *wrong, "eth0")

    def close(self):
        """sshd gives each login a session of its own, so those are found by their network."""
        for name, host in self.servers.items():
            for pid in self.client.run("ip", "netns", "pids", name).stdout.split():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            host.close()
        self.client.close()
        self._network.communicate()

    def _plug_in(self, name):
        self._addresses[name] = address = f"10.0.0.{len(self._addresses) + 2}"
        self.client.run("sh", "-ec", _PLUG_IN, "sh", name, address)
        return address
