"""Simulates several hosts with network namespaces, on a private switch that has no route out."""

import contextlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

import psutil

from tests.support.jobs import require, until

NETWORK = "198.18.0."  # set aside for testing
_AS_ROOT = os.geteuid() == 0


@dataclass
class Host:
    pid: int  # of its first process; killing that ends all the others
    address: str = ""

    @property
    def prefix(self):
        """Returns the words to put before a command so that it runs on this host."""
        user = [] if _AS_ROOT else ["--user", "--preserve-credentials"]
        enter = ["nsenter", f"--target={self.pid}", *user, "--net", "--mount", "--pid"]
        return [*enter, "--", "env", f"TESTS_OWN_NETWORK={NETWORK} ::ffff:{NETWORK}"]

    def shell(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def switch_off(self):
        with contextlib.suppress(psutil.Error):
            psutil.Process(self.pid).kill()


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        require("ip", "apt-get install iproute2")
        self._hosts = []
        self._switch = self._start([], [] if _AS_ROOT else ["--map-root-user"])
        self._switch.shell("ip link add name switch type bridge; ip link set switch up")

    def add_host(self, hidden=()):
        """Adds a host, which sees empty private folders in place of those in `hidden`."""
        host, number = self._start(self._switch.prefix, []), len(self._hosts) + 1
        host.address = f"{NETWORK}{number}"
        self._hosts.append(host)
        [*_, on_switch, _] = (
            Path(f"/proc/{host.pid}/status").read_text().split("NSpid:")[1].split("\n")[0].split()
        )
        self._switch.shell(
            f"ip link add port{number} type veth peer name eth0 netns {on_switch}\n"
            f"ip link set port{number} master switch up"
        )
        host.shell(f"ip link set lo up; ip addr add {host.address}/24 dev eth0; ip link set eth0 up")
        needed = [Path(__file__), Path(sys.prefix), Path(sys.base_prefix)]
        for folder in hidden:
            if not any(each.is_relative_to(folder) for each in needed):
                host.shell(f"mkdir -p '{folder}'; mount -t tmpfs none '{folder}'")
        return host

    def _start(self, prefix, options):
        new = ["unshare", *options, "--net", "--mount-proc", "--pid", "--fork", "--kill-child"]
        # A shell as process 1 reaps orphans, and this one ends when the test's process does.
        command = [*prefix, *new, "sh", "-c", "echo; cat"]
        holder = self.enter_context(subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE))
        assert holder.stdout.readline(), holder.stderr.read()
        shells = until(lambda: [p for p in psutil.Process(holder.pid).children(True) if p.name() == "sh"])
        host = Host(shells[0].pid)
        self.callback(host.switch_off)
        return host
