"""The `fast` fidelity: each operation takes its time from cached packet runs of the same fabric."""

from typing import Any

import simpy
from numpy.typing import ArrayLike

from fabricsim.collectives.operation import Operation
from fabricsim.network.fast.audit import Audit
from fabricsim.network.fast.call import FastCall
from fabricsim.network.fast.epochs import Schedule
from fabricsim.network.fast.state import FastState
from fabricsim.network.fast.steps import FastSteps
from fabricsim.network.interface import Cost, Work
from fabricsim.results.result import Columns, NetworkTotals
from fabricsim.spec.fabric import Fabric
from fabricsim.spec.options import RunOptions


def _reacts_to_queues(fabric: Fabric) -> bool:
    control = getattr(fabric.transport, "congestion_control", None)
    return fabric.flow_control.kind != "credit" or (control is not None and control.kind != "none")


class FastNetwork:
    fidelity = "fast"

    def __init__(self, env: simpy.Environment, schedule: Schedule, options: RunOptions) -> None:
        self._state, self._profiles = FastState(env, schedule, options.seed), schedule.sound
        self._audit = Audit(schedule.sound) if options.audit else None
        if self._audit:
            self._state.ledger.watch = self._audit.watch
        self._sections: dict[str, Any] = {}

    def cost(self, operation: Operation) -> Cost:
        return self._profiles.typical(operation).cost

    def open(self, operation: Operation) -> FastCall:
        return FastCall(self._state, self._profiles.exact(operation), exact=True)

    def start(self, operation: Operation) -> simpy.Event:
        return FastCall(self._state, self._profiles.typical(operation), exact=False).arrive_all()

    def repeat(self, work: Work, other_ps: ArrayLike, hidden_ps: int = 0) -> FastSteps:
        return FastSteps(self._state, work, other_ps, hidden_ps)

    def finish(self, time_ps: int) -> tuple[NetworkTotals, dict[str, Columns], list[str]]:
        schedule = self._state.schedule
        counts, link_bytes = self._state.ledger.totals()
        warnings = list(schedule.warnings)
        if self._state.sharing.was_contended and any(
            map(_reacts_to_queues, schedule.hardware.topology.fabrics.values())
        ):
            warnings.append(
                "operations competed for links, and the fast fidelity leaves out what pauses and congestion control "
                "then cost; check with --fidelity packet"
            )
        if self._profiles.incasts.was_estimated:
            warnings.append(
                "a hot receiver's queue sets off DCQCN, whose cost the fast fidelity can misjudge; check with --audit"
            )
        if self._audit:
            self._sections["audit"], line = self._audit.report()
            warnings.append(line)
        totals = NetworkTotals(*(round(count) for count in counts))
        return totals, {"links": schedule.bundles.table(link_bytes, time_ps)}, warnings

    def sections(self) -> dict[str, Any]:
        return self._sections
