"""What one run produced. `to_dict` is the JSON of `fabricsim run --json`."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

from numpy.typing import NDArray

from fabricsim.results.header import HEADER_KEYS, header, installed_version, stored_fields
from fabricsim.spec.errors import InputError, suggest

if TYPE_CHECKING:
    import pandas as pd

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class NetworkTotals:
    payload_bytes: int = 0
    delivered_bytes: int = 0
    # All that GPUs put on their links: headers, ACKs, link signals and resent packets too.
    wire_bytes: int = 0
    drops: int = 0
    link_retries: int = 0
    retransmits: int = 0
    frame_errors: int = 0
    timeouts: int = 0
    # Where the framing packs: stores, or loads' data, and the frames that they first left in.
    packed_stores: int = 0
    packed_frames: int = 0

    @property
    def stores_per_frame(self) -> float:
        return max(1.0, self.packed_stores / self.packed_frames) if self.packed_frames else 1.0

    @property
    def payload_share(self) -> float | None:
        return self.payload_bytes / self.wire_bytes if self.wire_bytes else None


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    topology: str
    workload: str
    fidelity: str
    seed: int
    time_s: float
    breakdown_s: dict[str, float]
    network: NetworkTotals
    warnings: list[str]
    # Further sections of the JSON, by their key: what only some kinds of workload have.
    sections: dict[str, Any] = field(default_factory=dict)
    # Rows per link, message or operation. They are saved as CSV and Parquet, not in the JSON.
    tables: dict[str, Columns] = field(default_factory=dict)
    version: str = field(default_factory=installed_version, kw_only=True)

    @property
    def partial(self) -> bool:
        """Whether Ctrl-C cut it short."""
        return bool(self.sections.get("partial"))

    def to_dict(self) -> dict[str, Any]:
        return {
            **header("run", self.version),
            "topology": self.topology,
            "workload": self.workload,
            "fidelity": self.fidelity,
            "seed": self.seed,
            "time_s": self.time_s,
            "breakdown_s": dict(self.breakdown_s),
            "warnings": list(self.warnings),
            "network": asdict(self.network) | {"stores_per_frame": self.network.stores_per_frame},
            **self.sections,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, which holds no tables."""
        own = stored_fields(cls, data, skip=("sections", "tables"))
        sections = {name: value for name, value in data.items() if name not in (*own, *HEADER_KEYS)}
        own["network"] = NetworkTotals(**{k: v for k, v in data["network"].items() if k != "stores_per_frame"})
        return cls(**own, sections=sections)

    def table(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        if name not in self.tables:
            raise InputError(f"this result has no table '{name}'; {suggest(name, self.tables)}")
        return pd.DataFrame(self.tables[name])
