"""Machines for the tests. Each has its own network, host name and processes, and all share the file system."""

import os
import subprocess
import sys
import time
from pathlib import Path

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}
SECONDS = 600


def wait_until(condition, what, *running):
    """Return the condition's first true value. Fail if one of the `running` processes ends first."""
    deadline = time.monotonic() + SECONDS
    while not (value := condition()):
        for process in running:
            assert process.poll() is None, f"a process ended before {what}:\n{process.output}"
        assert time.monotonic() < deadline, f"waited {SECONDS} s until {what}"
        time.sleep(0.5)
    return value


class Process(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("w") as file:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self._log.read_text()

    def finish(self, status=0):
        assert self.wait(SECONDS) == status, self.output
        return self.output


class Node:
    """It has no route to anything but the other node. Its namespaces have no name, and end with the test's process."""

    def __init__(self, name, folder):
        self.name, self.address, self._folder, self._processes = name, ADDRESSES[name], folder, []
        for each in ("home", "logs", "tmp"):
            (folder / each).mkdir(exist_ok=True)
        # Without this file, Ray asks the clouds' metadata servers which one it runs on.
        (folder / "home/ray_bootstrap_config.yaml").write_text("max_workers: 0")
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "LANG": "C.UTF-8",
            "OMP_NUM_THREADS": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        namespaces = ["--net", "--uts", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._first = subprocess.Popen(
            ["unshare", *namespaces, "bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self._first.stdout.readline(), "this machine does not allow new namespaces"
        self.pid = Path(f"/proc/{self._first.pid}/task/{self._first.pid}/children").read_text().strip()
        hosts = "".join(f"{address} {host}\n" for host, address in ({"localhost": "127.0.0.1"} | ADDRESSES).items())
        files = {"hosts": hosts, "nsswitch.conf": "hosts: files\n", "resolv.conf": "nameserver 127.0.0.1\n"}
        for file, text in files.items():
            (folder / file).write_text(text)
            self.run("mount", "--bind", folder / file, f"/etc/{file}")
        # The address is on a bridge, because a veth device disappears with the other node.
        setup = f"ip link set lo up; ip link add lan type bridge; ip address add {self.address}/24 dev lan"
        self.run("sh", "-ec", f"hostname {name}; mount -t tmpfs tmpfs /dev/shm; {setup}; ip link set lan up")

    def connect(self, other):
        pair = f"cable netns {self.pid} type veth peer name cable netns {other.pid}"
        subprocess.run(["ip", "link", "add", *pair.split()], check=True)
        for node in (self, other):
            node.run("ip", "link", "set", "cable", "master", "lan", "up")

    def start(self, *command, **variables):
        log = self._folder / f"logs/{self.name}-{len(self._processes)}-{Path(command[0]).name}.log"
        enter = ["nsenter", "--target", self.pid, "--net", "--uts", "--mount", "--pid", "env", "-C", self._folder]
        self._processes.append(Process([*enter, *map(str, command)], log, env=self.environment | variables))
        return self._processes[-1]

    def run(self, *command, status=0, **variables):
        return self.start(*command, **variables).finish(status)

    def count_unroutable(self):
        """Return how often the node's processes have tried an IPv4 address outside the two nodes' network."""
        names, values = (line.split() for line in self.run("grep", "^Ip:", "/proc/net/snmp").splitlines())
        return int(values[names.index("OutNoRoutes")])

    def cut_link(self):
        """Drop all packets. Neither side gets an error, and the node's processes keep running."""
        self.run("ip", "link", "set", "cable", "nomaster")

    def kill(self):
        """The kernel kills every process of a namespace when the first one ends."""
        self._first.stdin.close()
        for process in (self._first, *self._processes):
            process.wait(SECONDS)
