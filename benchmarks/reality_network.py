"""A few "nodes" on a slow network: Linux network namespaces, joined by rate-limited links to a bridge.

The bridge has a namespace of its own, so the host's network is never touched and no route leads out.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress

RATE = "200mbit"
INTERFACE = "wire"
_SUBNET = "198.18.0"  # set aside for benchmarks by RFC 2544


class Unavailable(Exception):
    pass


def _run(command):
    done = subprocess.run(command.split(), capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def address(node):
    return f"{_SUBNET}.{node + 1}"


def _empty(namespace):
    """Only this benchmark starts processes there. torchrun's workers leave their parent's process group."""
    for pid in _run(f"ip netns pids {namespace}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextmanager
def shaped_network(nodes):
    """Yields the nodes' namespaces. They are removed on leaving, with whatever still runs in them."""
    if not hasattr(os, "geteuid") or os.geteuid() != 0:
        raise Unavailable("making network namespaces needs root")
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Unavailable("it needs `ip` and `tc`, from iproute2")
    prefix = f"gpu-emulator-{os.urandom(4).hex()}"
    hub, names = f"{prefix}-hub", [f"{prefix}-{node}" for node in range(nodes)]
    with ExitStack() as stack:
        for name in (hub, *names):
            _run(f"ip netns add {name}")
            stack.callback(_run, f"ip netns delete {name}")
            stack.callback(_empty, name)
        _run(f"ip -n {hub} link add switch up type bridge")
        for node, name in enumerate(names):
            _run(f"ip -n {hub} link add port{node} type veth peer name {INTERFACE} netns {name}")
            _run(f"ip -n {hub} link set port{node} master switch up")
            _run(f"ip -n {name} address add {address(node)}/24 dev {INTERFACE} noprefixroute")
            _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {name} link set {INTERFACE} up")
            # BBR, the default on some systems, paces below the line rate.
            _run(f"ip -n {name} route add {_SUBNET}.0/24 dev {INTERFACE} congctl cubic")
            for end, device in ((name, INTERFACE), (hub, f"port{node}")):
                _run(f"tc -n {end} qdisc add dev {device} root tbf rate {RATE} burst 128kb limit 8mb")
        yield names


def run_on_nodes(namespaces, command_of, environment, limit_seconds):
    """Runs `command_of(node)` on every node at once, and returns node 0's output."""
    environment = {**environment, "GLOO_SOCKET_IFNAME": INTERFACE}
    with ExitStack() as stack:
        logs, processes = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in namespaces], []
        for node, (name, log) in enumerate(zip(namespaces, logs, strict=True)):
            command = ["ip", "netns", "exec", name, *map(str, command_of(node))]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            processes.append(stack.enter_context(process))
            stack.callback(_empty, name)
            stack.callback(process.kill)
        deadline = time.monotonic() + limit_seconds
        while True:
            statuses = [each.poll() for each in processes]
            if any(statuses) or None not in statuses or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        node = next((node for node, status in enumerate(statuses) if status), 0)
        logs[node].seek(0)
        if set(statuses) != {0}:
            what = "failed" if any(statuses) else f"did not finish in {limit_seconds} s"
            raise SystemExit(f"{logs[node].read()[-3000:]}\nNode {node} {what}.")
        return logs[node].read()
