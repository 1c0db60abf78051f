"""Price files: the machines that a user can get, and what each costs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from emulator.common.documents import Document, read_yaml
from emulator.common.errors import InputError
from emulator.common.files import PathLike
from emulator.common.units import YEAR, parse_fraction, parse_number, plain_figure, split_money
from emulator.hardware.names import MAX_GPUS
from emulator.scenario.gpu import gpu_named
from emulator.scenario.kinds import GPUS
from emulator.scenario.parsing import parse_field

VERSION = 1
MAX_MACHINES = 500
USUAL_LIFETIME_YEARS = 3.0
_PRICES = ("price_per_hour", "price_per_gpu_hour", "purchase_price")
_FABRIC = ("oversubscription", "nodes_per_switch")
_SYMBOLS = {"$": "USD CAD AUD NZD SGD HKD", "US$": "USD", "€": "EUR", "£": "GBP", "¥": "JPY CNY", "₹": "INR"}
_Text = Annotated[str, Meta(min_length=1, max_length=200)]
_Figure = float | _Text


class _Entry(Struct, forbid_unknown_fields=True):
    gpu: _Text
    gpus: _Figure
    name: _Text | None = None
    link: _Text | None = None
    price_per_hour: _Figure | None = None
    price_per_gpu_hour: _Figure | None = None
    purchase_price: _Figure | None = None
    lifetime_years: _Figure | None = None
    utilization: _Figure | None = None
    max_nodes: _Figure | None = None
    network: _Text | None = None
    oversubscription: _Figure | None = None
    nodes_per_switch: _Figure | None = None


class _File(Struct, forbid_unknown_fields=True):
    machines: Annotated[list[_Entry], Meta(min_length=1, max_length=MAX_MACHINES)]
    version: int = VERSION
    currency: Annotated[str, Meta(max_length=12)] | None = None
    note: Annotated[str, Meta(max_length=500)] | None = None


class Purchase(NamedTuple):
    """A node that is bought. A job pays for the hours that it takes of those that the node will work."""

    price: float
    years: float
    utilization: float

    @property
    def per_hour(self) -> float:
        return self.price / (self.years * YEAR / 3600 * self.utilization)


class Offer(NamedTuple):
    """One kind of node."""

    name: str
    gpu: str
    gpus: int
    link: str | None
    max_nodes: int
    network: str | None
    price: float
    """This is for an hour of a whole node, or of one GPU."""
    by_the_gpu: bool
    purchase: Purchase | None = None
    """`price` is then what running it costs, if anything."""
    fabric: tuple[tuple[str, float], ...] = ()
    """The fields that it gives for the fabric above the leaf switches."""

    def cost(self, gpus: int, nodes: int, seconds: float) -> float:
        owning = self.purchase.per_hour * nodes if self.purchase else 0.0
        return (self.price * (gpus if self.by_the_gpu else nodes) + owning) * seconds / 3600


class Prices(NamedTuple):
    offers: tuple[Offer, ...]
    currency: str
    note: str


def read_prices(path: PathLike) -> Prices:
    document = read_yaml(path)
    if not isinstance(document.data, dict):
        fix = "It needs a list under `machines:`; see `plan --help`."
        raise InputError(f"is not a price file. {fix}", str(path))
    document.check_format("price file", VERSION)
    file = document.convert(_File)
    offers: dict[str, Offer] = {}
    for index, entry in enumerate(file.machines):
        offer = _offer(entry, document, index)
        if offers.setdefault(offer.name, offer) is not offer:
            where = document.where("machines", index, "name")
            raise InputError(f"two machines are called {offer.name!r}. Give each its own name.", where)
    return Prices(tuple(offers.values()), _currency(file, document), " ".join((file.note or "").split()))


def _currency(file: _File, document: Document) -> str:
    """Gives it as stated, or as the prices show it. Prices in two currencies cannot be compared."""
    currency = (file.currency or "").strip()
    for (index, entry), key in product(enumerate(file.machines), _PRICES):
        own = split_money(_settled(getattr(entry, key) or 0, key, document))[1]
        if not same_currency(own, currency):
            cause = f"this price is in {own}, and others are in {currency}."
            raise InputError(
                f"{cause} Give them all in one currency.", document.where("machines", index, key)
            )
        currency = currency or own
    return currency


def same_currency(one: str, other: str) -> bool:
    """An empty currency goes with any."""
    return not (one and other) or bool(_codes(one) & _codes(other))


def _codes(currency: str) -> set[str]:
    return set(_SYMBOLS.get(currency, currency.upper()).split())


def _settled(value: object, key: str, document: Document) -> str:
    """Nobody gives a purchase price to three decimals, so `7.000 €` is never taken for 7."""
    if key != "purchase_price":
        return plain_figure(str(value), key in ("gpus", "max_nodes"), document.marks)
    marks = document.marks if "," in str(value) else document.marks - {"."}
    return re.sub(r"[\d.,]+(e\S+)?", lambda amount: plain_figure(amount[0], True, marks), str(value))


def _offer(entry: _Entry, document: Document, index: int) -> Offer:
    def refuse(key: str, message: str) -> InputError:
        return InputError(message, f"{document.where('machines', index, key)}, {key}")

    def read(key: str, parse: Callable[[str], Any]) -> Any:
        value = getattr(entry, key)
        try:
            return None if value is None else parse(_settled(value, key, document))
        except InputError as error:
            raise refuse(key, error.message) from None

    def within(key: str, parse: Callable[[object], float], usual: float, most: float) -> float:
        if getattr(entry, key) is None:
            return usual
        if entry.purchase_price is None:
            raise refuse(key, "is for a machine that you buy. Add purchase_price, or leave this out.")
        number: float = read(key, parse)
        if not 0.001 <= number <= most:
            raise refuse(key, f"{number:g} is out of range. Give a figure from 0.001 to {most:g}.")
        return number

    gpu, gpus, nodes = entry.gpu.strip(), read("gpus", GPUS.parse), read("max_nodes", GPUS.parse) or 1
    if os.path.isfile(beside := Path(document.name).parent / gpu) and "." in gpu:
        gpu = str(beside)
    label = gpu_named(gpu, f"{document.where('machines', index, 'gpu')}, gpu").label
    link, network = (read(key, partial(parse_field, key)) for key in ("link", "network"))
    per_node, per_gpu, bought = (read(key, lambda text: split_money(text)[0]) for key in _PRICES)
    years = within("lifetime_years", parse_number, USUAL_LIFETIME_YEARS, 100)
    utilization = within("utilization", parse_fraction, 1.0, 1)
    purchase = None if bought is None else Purchase(bought, years, utilization)
    if (per_node is None) == (per_gpu is None) and not (purchase and per_node is None):
        fix = "For a node that you buy, give purchase_price."
        raise refuse("price_per_hour", f"give either this, for a whole node, or price_per_gpu_hour. {fix}")
    if not gpus or gpus * nodes > MAX_GPUS:
        raise refuse("gpus", f"a machine has from 1 to {MAX_GPUS:,} GPUs over all its nodes.")
    if nodes > 1 and not network:
        raise refuse("max_nodes", "several nodes need a network. Add one, like `network: eth-25g`.")
    if network and entry.max_nodes is None:
        raise refuse("network", "is for several nodes. Say how many you can get, like `max_nodes: 4`.")
    details = ", ".join(filter(None, (f"{gpus:,} per node", link, network)))
    name = (entry.name or "").strip() or f"{label} ({details})"
    fabric = tuple((key, value) for key in _FABRIC if (value := read(key, partial(parse_field, key))))
    price = per_node or per_gpu or 0.0
    return Offer(name, gpu, gpus, link, nodes, network, price, per_node is None, purchase, fabric)
