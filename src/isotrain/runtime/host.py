"""Facts about the machine that this process runs on. Needs no torch."""

import fcntl
import functools
import ipaddress
import math
import os
import socket
import struct
import sys
import time
from pathlib import Path

from isotrain import environment

LOOPBACK = "127.0.0.1"
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR


@functools.cache
def identity() -> str:
    """Equal for processes that see one another's process ids and share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [str(Path(f"/proc/self/ns/{kind}").stat().st_ino) for kind in ("pid", "net")]
    except OSError:
        return socket.gethostname()
    return "/".join([socket.gethostname(), boot, *spaces])


def cores() -> int:
    """The physical cores that this process may use, within its affinity and its CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    physical = {_read(siblings.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)}
    quota = _read("/sys/fs/cgroup/cpu.max").split() or [
        _read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us") for name in ("quota", "period")
    ]
    if all(number.isdecimal() for number in quota):
        return min(len(physical), math.ceil(int(quota[0]) / int(quota[1])))
    return len(physical)


def is_stopped(pid: int) -> bool:
    """Whether a signal, not a debugger, has stopped the process."""
    return _read(f"/proc/{pid}/stat").rpartition(") ")[2].startswith("T")


def start_of(pid: int | str) -> str:
    """When a living process began, which tells it from a later one with its id. Else empty."""
    fields = _read(f"/proc/{pid}/stat").rpartition(") ")[2].split()
    return fields[19] if fields and fields[0] not in "ZX" else ""


def frozen_after() -> float:
    """Seconds for which a process may be stopped, or a host silent, before the job is ended."""
    return environment.seconds("frozen_after", 15)


class WakingClock:
    """Seconds that hardly advance while this process is itself suspended or starved.

    The others' silence during such a time proves nothing about them.
    """

    def __init__(self, longest_step: float = 1.0) -> None:
        self._longest_step = longest_step
        self._read_at, self._seconds = time.monotonic(), 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._seconds += min(self._read_at - before, self._longest_step)
        return self._seconds


def is_loopback(address: str) -> bool:
    """Whether a numeric address is out of other hosts' reach."""
    return ipaddress.ip_address(address).is_loopback


def address_towards(peer: str) -> str:
    """This host's address on the route to `peer`. Nothing is sent."""
    family, kind, _, _, target = _resolve(peer, socket.SOCK_DGRAM)
    with socket.socket(family, kind) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def owns(address: str) -> bool:
    """Whether a name or address stands for this host."""
    try:
        family, kind, _, _, target = _resolve(address, socket.SOCK_DGRAM)
        with socket.socket(family, kind) as probe:
            probe.bind((target[0], 0))
    except OSError:
        return False
    return True


def interface_of(address: str) -> str | None:
    """The network interface that has a numeric address, if that can be told."""
    if is_loopback(address):
        return "lo" if sys.platform == "linux" else "lo0"
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(
                    probe, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode())
                )
            except OSError:
                continue
            if socket.inet_ntoa(reply[20:24]) == address:
                return name
    return None


def listen(port: int = 0, *, public: bool) -> socket.socket:
    """A listening socket, on every interface if `public` and otherwise on loopback alone."""
    if public and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    return socket.create_server(("" if public else LOOPBACK, port), backlog=socket.SOMAXCONN)


def _resolve(name: str, kind: int) -> tuple[int, int, int, str, tuple[str | int | bytes, ...]]:
    """The first IPv4 address of `name`, or else its first IPv6 one."""
    return min(socket.getaddrinfo(name, 9, type=kind), key=lambda found: found[0])


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
