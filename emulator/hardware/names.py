"""The spellings of links, networks and collectives."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple, get_args

from emulator.common.errors import InputError, unknown_name
from emulator.common.text import choose, fold
from emulator.common.units import parse_bandwidth, parse_seconds

MAX_GPUS = 2**20
MAX_NICS = 144
CALIBRATED = "calibrated"

Generation = Literal[
    "kepler", "maxwell", "pascal", "volta", "turing", "ampere", "ada", "hopper", "blackwell",
    "cdna2", "cdna3", "cdna4", "cpu",
]  # fmt: skip
Lanes = Literal[1, 2, 4, 8, 16]

LINKS = {
    "pcie": "the GPU's own PCIe generation and lanes, with peer-to-peer if the GPU has it",
    **{f"pcie{n}": f"PCIe {n} with peer-to-peer" for n in (3, 4, 5)},
    **{f"pcie{n}-nop2p": f"PCIe {n}, through host memory" for n in (3, 4, 5)},
    "pcie4-x8": "any of these on so many lanes: x1, x2, x4, x8 or x16, as in pcie3-x4-nop2p",
    "pcie4-desktop": "any of these in a desktop, whose GPUs share its few lanes; usual for two without P2P",
    "pcie4-server": "any of these in a server or workstation, with lanes for every GPU; usual otherwise",
    "nvlink": "the GPU's usual NVLink: bridged pairs, cube mesh, direct mesh or NVSwitch",
    "nvswitch": "NVLink through NVSwitch",
    "xgmi": "AMD's direct mesh",
    "loopback": "gloo between processes of one host",
    CALIBRATED: "as the calibration measured it",
}
NETWORKS = {
    "eth": "Ethernet (TCP)",
    "roce": "RoCE",
    "efa": "EFA",
    "ib": "InfiniBand",
    "slingshot": "Slingshot",
}
RINGS = ("allreduce", "allgather", "reduce-scatter", "broadcast", "reduce")
COLLECTIVES = (*RINGS, "all-to-all", "send")
ONE_WAY = ("broadcast", "reduce", "send")
"""Collectives that run along a chain, with no hop back to its start."""
OPERATIONS = ("scatter", "gather", *COLLECTIVES)

_PCIE_SUFFIX = r"nop2p|desktop|server|[x×][0-9]{1,3}"
_PCIE = rf"pcie(?:(?:gen)?([0-9])(?:\.0)?)?((?:{_PCIE_SUFFIX})*)"
_NETWORK = r"([a-z]+)-?(?:(\d{1,6})[x×])?(\d{1,9}(?:[.,]\d{1,2}|\.\d{3,6})?)([mgt])(?:bit|bps|be|bit/s)?"
_NETWORK_FORM = "Write KIND-[COUNTx]RATE with the rate in bits a second, like eth-25g or ib-8x200g."


class OwnLink(NamedTuple):
    bandwidth: float
    latency: float


class Pcie(NamedTuple):
    """What a PCIe link's name says. The rest is the GPU's own."""

    generation: int | None = None
    lanes: int | None = None
    without_p2p: bool = False
    host: str | None = None
    """This is `desktop` or `server`."""

    @property
    def name(self) -> str:
        suffixes = self.lanes and f"x{self.lanes}", self.without_p2p and "nop2p", self.host
        return f"pcie{self.generation or ''}" + "".join(f"-{suffix}" for suffix in suffixes if suffix)


class Network(NamedTuple):
    """A node's adapters. `rate` is each one's line rate, in bytes a second."""

    kind: str
    nics: int
    rate: float

    @property
    def name(self) -> str:
        figure, unit = self._figure
        return f"{self.kind}-{f'{self.nics}x' if self.nics > 1 else ''}{figure}{unit.lower()}"

    @property
    def node_rate(self) -> float:
        return self.nics * self.rate

    def described(self, noun: str = "node") -> str:
        figure, unit = self._figure
        count = f"{self.nics} × " if self.nics > 1 else ""
        return f"{NETWORKS[self.kind]}, {count}{figure} {unit}bit/s per {noun}"

    @property
    def _figure(self) -> tuple[str, str]:
        bits = self.rate * 8
        return (f"{bits / 1e9:g}", "G") if bits >= 1e9 else (f"{bits / 1e6:g}", "M")


def parse_own_link(text: str) -> OwnLink | None:
    """Reads `40GB/s+5us`, or `40GB/s` alone. It gives None if the text is a name instead."""
    if not re.match(r"\s*[-+.\d]", text):
        return None
    rate, *delay = re.split(r"(?<=[sS ])\+", text, maxsplit=1)
    link = OwnLink(parse_bandwidth(rate), parse_seconds(delay[0]) if delay else 0.0)
    if not 1e3 <= link.bandwidth <= 1e15 or link.latency > 10:
        raise InputError(
            f"{text!r} is out of range: a link runs at 1kB/s to 1000TB/s, with at most 10s latency."
        )
    return link


def parse_pcie(text: str) -> Pcie | None:
    """Reads `pcie4-x8-nop2p-server`, with the suffixes in any order, or `PCIe 4.0 x16`. Other links give None."""
    if not (match := re.fullmatch(_PCIE, fold(text))):
        return None
    suffixes = set(re.findall(_PCIE_SUFFIX, match[2]))
    hosts = suffixes & {"desktop", "server"}
    widths = suffixes - hosts - {"nop2p"}
    for rivals in (hosts, widths):
        if len(rivals) > 1:
            raise InputError(f"a link cannot be both {' and '.join(sorted(rivals)[:2])}. Give one of them.")
    generation, lanes = int(match[1]) if match[1] else None, int(widths.pop()[1:]) if widths else None
    if generation not in (None, 3, 4, 5):
        raise InputError(
            f"PCIe {generation} is not modelled. Give pcie3, pcie4 or pcie5, or your own, like 40GB/s+5us."
        )
    if lanes not in (None, *get_args(Lanes)):
        raise InputError(f"no PCIe slot has {lanes} lanes. Give x1, x2, x4, x8 or x16.")
    return Pcie(generation, lanes, "nop2p" in suffixes, min(hosts, default=None))


def check_link(text: str) -> str:
    """Gives the link's usual spelling."""
    if own := parse_own_link(text):
        latency = f"+{own.latency * 1e6:.9g}us" if own.latency else ""
        return f"{own.bandwidth / 1e9:.9g}GB/s{latency}"
    if pcie := parse_pcie(text):
        return pcie.name
    try:
        return choose("link", text, LINKS)
    except InputError as error:
        raise InputError(f"{error.message} Or give your own, like 40GB/s+5us.") from None


def parse_network(text: str) -> Network:
    if not (match := re.fullmatch(_NETWORK, re.sub(r"[\s_]+", "", text[:100].lower()))):
        raise InputError(f"{text[:40]!r} is not a network. {_NETWORK_FORM} Kinds: {', '.join(NETWORKS)}.")
    kind = {"ethernet": "eth", "tcp": "eth", "infiniband": "ib"}.get(match[1], match[1])
    if kind not in NETWORKS:
        raise unknown_name("network kind", kind, NETWORKS)
    nics = int(match[2] or 1)
    bits = float(match[3].replace(",", ".")) * {"m": 1e6, "g": 1e9, "t": 1e12}[match[4]]
    if not 1 <= nics <= MAX_NICS or not 1e6 <= bits <= 1e14:
        raise InputError(f"{text!r} is out of range: a node has 1 to {MAX_NICS} adapters of 1m to 100t each.")
    return Network(kind, nics, bits / 8)


def check_network(text: str) -> str:
    """Gives the network's usual spelling."""
    return CALIBRATED if fold(text) == CALIBRATED else parse_network(text).name


def bus_factor(op: str, ranks: int) -> float:
    """Gives the bus bytes per byte of message, as in nccl-tests' *GetBw."""
    if ranks < 2:
        return 0.0
    return 1.0 if op in ONE_WAY else (2 if op == "allreduce" else 1) * (ranks - 1) / ranks
