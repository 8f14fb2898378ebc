"""`kind: traffic`: bare flows with no library cost."""

from fabricsim.runtime.traffic.simulation import check, run

__all__ = ["check", "run"]
