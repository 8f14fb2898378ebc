"""Rates that transfers have had cut stay so for a while after those have ended."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from fabricsim.network.fast.contention.courses import Courses, Scene
from fabricsim.network.fast.contention.flow import Flow

_MOST_AFTERMATHS = 8
# A transfer that took this share longer than alone has had its rates cut, and DCQCN takes about so many of its periods
# of increase to win back half a link.
_CUT_SHARE, _RECOVERY_PERIODS = 0.1, 256


@dataclass(frozen=True)
class Aftermath:
    """What a scene leaves behind for the steps of one job on some links."""

    scene: Scene
    job: int
    mask: int
    lasts_ps: float
    # How much of the episode's length the scene had.
    share: float
    ended_ps: int = 0


class Aftermaths:
    def __init__(self) -> None:
        self._coming: dict[Flow, dict[tuple[int, int], Aftermath]] = {}
        self._begun: list[Aftermath] = []
        # By job and links: when a transfer whose rates were cut last ended.
        self._cut_ps: dict[tuple[int, int], int] = {}

    def started_cut(self, ended: Flow, now_ps: int, increase_period_ps: int) -> bool:
        """Whether a transfer took over connections that an earlier one had left slow, which no episode knows."""
        cut_ps = self._cut_ps.get(key := (ended.demand.job, ended.mask))
        if ended.delay_ps > _CUT_SHARE * ended.period_ps:
            self._cut_ps[key] = now_ps
        return cut_ps is not None and ended.start_ps - cut_ps < _RECOVERY_PERIODS * increase_period_ps

    def expect(self, transfer: Flow, aftermath: Aftermath) -> None:
        """A transfer leaves that of the largest scene that it was in."""
        own, key = self._coming.setdefault(transfer, {}), (aftermath.job, aftermath.mask)
        if key not in own or len(own[key].scene.sources) <= len(aftermath.scene.sources):
            own[key] = aftermath

    def begin(self, ended: Flow, now_ps: int) -> None:
        kept = [each for each in self._begun if each.ended_ps + each.lasts_ps > now_ps]
        new = [replace(each, ended_ps=now_ps) for each in self._coming.pop(ended, {}).values()]
        self._begun = [*kept, *new][-_MOST_AFTERMATHS:]

    def on(self, flow: Flow, now_ps: int) -> list[Aftermath]:
        if flow.is_long:
            return []
        own = (each for each in self._begun if each.job == flow.demand.job and each.mask & flow.mask)
        return [each for each in own if each.ended_ps + each.lasts_ps > now_ps]

    def paces(self, flow: Flow, now_ps: int, courses: Courses) -> Iterator[tuple[float, float, float]]:
        """For each that it feels: its speed, the part of that delay that may be wrong, and until when that holds."""
        for each in self.on(flow, now_ps):
            if course := courses.beside([flow.source], each.scene):
                since_ps = now_ps - each.ended_ps
                step_ps = max(courses.recovery_ps, since_ps / 4)
                speed = course.speed_after(0, since_ps + min(step_ps, flow.left_ps) / 2)
                yield 1 / (1 + each.share * (1 / speed - 1)), course.doubt, now_ps + step_ps
