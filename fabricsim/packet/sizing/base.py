"""What every part of sizing needs: a network's rates and delays, and ways to default, warn and refuse by key."""

import math

from fabricsim.packet.core import state
from fabricsim.spec.errors import InputError
from fabricsim.spec.scenario import System
from fabricsim.spec.units import PS_PER_S
from fabricsim.topology.wiring import Network


class SizingBase:
    def __init__(self, system: System, network: Network) -> None:
        self.system, self.network, self.spec = system, network, network.fabric
        # The core's record.
        self.fabric = state.Fabric()
        self.switch_buffer_bytes = 0
        self.warnings: list[str] = []
        # Each default that was worked out, by its key in the file.
        self.defaults: dict[str, int] = {}
        self._rate_Bps = float(network.plane.rate_Bps.max(initial=self.spec.link.rate_Bps))
        self.latency_ps = int(network.plane.latency_ps.max(initial=0))

    def error(self, key: str, message: str) -> InputError:
        return self.system.document.error(f"{self.network.name}.{key}", message)

    def warn(self, key: str, message: str) -> None:
        self.warnings.append(f"{self.network.name}.{key}: {message}")

    def given_or(self, key: str, given: int | None, default: float) -> int:
        if given is None:
            given = self.defaults[key] = math.ceil(default)
        return given

    def check_size(self, key: str, size_bytes: int, least_bytes: int, line_rate_bytes: int) -> None:
        if size_bytes < least_bytes:
            fix = f"give at least {least_bytes} B, or {line_rate_bytes} B for line rate"
            raise self.error(key, f"{size_bytes} B cannot hold one packet; {fix}")
        if size_bytes < line_rate_bytes:
            self.warn(key, f"{size_bytes} B is too small for line rate, which needs {line_rate_bytes} B")

    def bytes_in(self, time_ps: float) -> int:
        """On the fastest link."""
        return math.ceil(self._rate_Bps * time_ps / PS_PER_S)

    def time_ps(self, size_bytes: float) -> int:
        """On the slowest link."""
        slowest_Bps = float(self.network.plane.rate_Bps.min(initial=self._rate_Bps))
        return math.ceil(size_bytes * PS_PER_S / slowest_Bps)

    def path_ps(self, wire_bytes: int) -> int:
        """One packet along the longest idle route, between the two ports."""
        serialisations = 1 if self.fabric.cut_through else max(1, len(self.network.longest_path))
        idle_ps = self.network.idle_latency_ps - 2 * self.fabric.endpoint_ps
        return idle_ps + serialisations * self.time_ps(wire_bytes)
