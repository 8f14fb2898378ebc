"""`kind: replay`: a trace's kernels keep their recorded times, and the fabric supplies its collectives'."""

from fabricsim.runtime.replay.simulation import check, run

__all__ = ["check", "run"]
