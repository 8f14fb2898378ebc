"""Transfers that are too brief, beside the steps that they meet, to be worth an episode."""

from collections.abc import Callable
from dataclasses import dataclass

from fabricsim.network.fast.contention.flow import Flow
from fabricsim.topology.plane import Floats

# One may last this share of a step, and all together that share of the time since the steps began.
_BRIEF_SHARE, _ALL_BRIEF_SHARE = 0.05, 0.05

# Is told of time that may be wrong, and of the load on whose links it was spent.
Doubt = Callable[[float, Floats], None]


@dataclass
class _Account:
    """Of the steps on some links: when they began, and how long and until when brief transfers have met them."""

    first_ps: int
    spent_ps: float = 0
    until_ps: float = 0


class BriefTransfers:
    def __init__(self, doubt: Doubt) -> None:
        self._doubt, self._accounts = doubt, dict[int, _Account]()

    def note(self, steps: Flow) -> None:
        if steps.mask not in self._accounts:
            self._accounts[steps.mask] = _Account(steps.start_ps)

    def admit(self, steps: Flow, now_ps: int, length_ps: float) -> bool:
        """A transfer cannot delay the steps by much more than it lasts, and half of that counts as uncertain."""
        account = self._accounts[steps.mask]
        more_ps = max(0, now_ps + length_ps - max(now_ps, account.until_ps))
        allowed_ps = _ALL_BRIEF_SHARE * (now_ps - account.first_ps + steps.period_ps)
        if length_ps > _BRIEF_SHARE * steps.period_ps or account.spent_ps + more_ps > allowed_ps:
            return False
        account.spent_ps, account.until_ps = account.spent_ps + more_ps, max(account.until_ps, now_ps + length_ps)
        self._doubt(more_ps / 2, steps.demand.busy_ps)
        return True
