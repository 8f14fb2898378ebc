"""The user's prices: what each part costs and draws. None ships, since none is public."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import Field

from fabricsim.files.paths import home_expanded
from fabricsim.files.versions import check_format
from fabricsim.spec.base import Spec, validate
from fabricsim.spec.document import Document, read_document
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import Number

FORMAT = 1


class PartPrice(Spec):
    price: Number | None = Field(default=None, le=1e15)
    watts: Number | None = Field(default=None, le=1e9)


class NetworkPrices(Spec):
    switch: PartPrice | None = None
    copper_cable: PartPrice | None = None
    # An optical link is one fibre, and an optic at each end.
    fibre: PartPrice | None = None
    optic: PartPrice | None = None
    nic: PartPrice | None = None


class SystemPrices(NetworkPrices):
    # With its share of the host.
    gpu: PartPrice | None = None
    # What differs on the scale-out network.
    scale_out: NetworkPrices | None = None


class Prices(SystemPrices):
    # A label. Nothing is converted.
    currency: str = ""
    # Over which the parts are written off, in a straight line.
    years: Number | None = Field(default=None, ge=1e-3, le=1000)
    # The price of a kWh.
    electricity: Number | None = Field(default=None, le=1e15)
    # The facility's power over that of the parts.
    pue: Number = Field(default=1, ge=1, le=100)
    # What differs for a topology, by its name.
    topologies: dict[str, SystemPrices] = Field(default_factory=dict)

    def of(self, topology: str, network: str, part: str) -> PartPrice:
        """Each figure from the most particular place that gives it."""
        systems = [each for each in (self.topologies.get(topology), self) if each]
        holders = [*(each.scale_out for each in systems if network == "scale_out"), *systems]
        entries = [entry for holder in holders if (entry := getattr(holder, part, None))]
        figures = {
            name: next((getattr(each, name) for each in entries if getattr(each, name) is not None), None)
            for name in ("price", "watts")
        }
        return PartPrice.model_construct(**figures)


def load_prices(source: str | Path | Mapping[str, Any] | None) -> Prices:
    if isinstance(source, str | PathLike):
        document = read_document(home_expanded(source))
    elif isinstance(source, Mapping | None):
        document = Document("prices", dict(source or {}))
    else:
        raise InputError("prices: expected a path or a mapping, as in {'switch': {'price': ..., 'watts': ...}}")
    check_format(document.place(("format",)), document.data.pop("format", FORMAT), FORMAT)
    return validate(Prices, document)
