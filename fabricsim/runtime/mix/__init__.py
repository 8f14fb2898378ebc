"""`kind: mix`: several serving, replay and traffic jobs on one fabric."""

from fabricsim.runtime.mix.simulation import run

__all__ = ["run"]
