"""The GPU as an instrument: what it is, and how long work takes on it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from itertools import pairwise
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from fabricsim.spec import presets
from fabricsim.spec.errors import InputError

Run = Callable[[], Any]
# Work that calls its argument at the end of each of its parts.
Laps = Callable[[Run], Any]

# What `torch.cuda._sleep` launches. No model does, so it can mark places in a profile.
_MARK = "spin_kernel"
_LAP_ROUNDS = 3
# PCIe and NVL cards have the name of the SXM part, but not its rates.
_OTHER_PARTS = re.compile(r"pcie|nvl|40gb|mig")


class Activity(NamedTuple):
    """A kernel or a copy."""

    name: str
    start_ns: float
    end_ns: float


class Gpu:
    def __init__(self) -> None:
        if not torch.cuda.is_available():
            raise InputError("this needs a GPU, and PyTorch sees none; the shipped traces and calibrations need none")
        self.device = torch.device("cuda", torch.cuda.current_device())
        properties = torch.cuda.get_device_properties(self.device)
        self.name: str = properties.name
        self.memory_bytes: int = properties.total_memory
        self.cache_bytes: int = properties.L2_cache_size
        # AMD's FP8 has another format before MI350.
        self.has_fp8 = not torch.version.hip and (properties.major, properties.minor) >= (8, 9)
        self._stream = torch.cuda.Stream()
        self._filler = torch.ones(self.cache_bytes, dtype=torch.float32, device=self.device)
        # What timing an empty graph would give.
        self._launch_ns = 0.0
        few, many = (self.cold_time_ns(self.graph(partial(self.mark, count)), 9) for count in (8, 24))
        self._launch_ns = max(0.0, few - (many - few) / 2)

    @property
    def accelerator(self) -> str | None:
        """The preset that this GPU is, if there is one."""
        words = re.split(r"[ -]", self.name.lower())
        names = (name for name in presets.preset_names("accelerator") if name.partition("-")[0] in words)
        return None if _OTHER_PARTS.search(self.name.lower()) else next(names, None)

    @property
    def software(self) -> dict[str, str]:
        runtime = {"rocm": torch.version.hip} if torch.version.hip else {"cuda": str(torch.version.cuda)}
        return {"torch": str(torch.__version__), "triton": version("triton")} | runtime

    def tidy(self) -> None:
        """Memory of finished graphs is only returned on request, and cannot be during a capture."""
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > self.memory_bytes / 3:
            torch.cuda.empty_cache()

    def graph(self, run: Run) -> Run:
        """What replays `run`, which must have run before. `torch.cuda.graph` would empty the allocator each time."""
        self.tidy()
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            # Libraries make their workspace for a stream at its first use, which must not be inside a graph.
            torch.cuda.current_blas_handle()
            graph.capture_begin()
            try:
                run()
            finally:
                graph.capture_end()
        replay: Run = graph.replay
        return replay

    def _times_ns(self, run: Run, repeats: int, before: Run) -> list[float]:
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in events:
            before()
            start.record()
            run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e6 - self._launch_ns for start, end in events]

    def cold_time_ns(self, run: Run, repeats: int = 4) -> float:
        """With L2 full of other data, as a layer finds it. The least, since a late host only adds."""
        return min(self._times_ns(run, repeats, self._filler.sum))

    def steady_time_ns(self, run: Run, seconds: float) -> float:
        """Back to back for about `seconds`, of which the first half lets the clocks settle."""
        start = perf_counter()
        self._times_ns(run, 1, lambda: None)
        once_s = min(perf_counter() - start, self._times_ns(run, 1, lambda: None)[0] / 1e9)
        repeats = min(1000, max(2, round(seconds / max(once_s, 1e-6))))
        return median(self._times_ns(run, repeats, lambda: None)[repeats // 2 :])

    def lap_times_ns(self, run: Laps) -> list[float]:
        """Each part's time in a graph, with that of reading the clock. A profiler would slow later eager launches."""
        stamps: list[torch.cuda.Event] = []

        def stamp() -> None:
            stamps.append(torch.cuda.Event(enable_timing=True, external=True))
            stamps[-1].record()

        def stamped() -> None:
            stamp()
            run(stamp)

        replay, rounds = self.graph(stamped), []
        for _ in range(_LAP_ROUNDS):
            replay()
            replay()
            torch.cuda.synchronize()
            rounds.append([start.elapsed_time(end) * 1e6 for start, end in pairwise(stamps)])
        return list(map(median, zip(*rounds, strict=True)))

    def host_times_ns(self, run: Laps) -> list[float]:
        """What the host takes to launch each part."""
        torch.cuda.synchronize()
        times_s = [perf_counter()]
        run(lambda: times_s.append(perf_counter()))
        return [(end - start) * 1e9 for start, end in pairwise(times_s)]

    def mark(self, count: int = 1) -> None:
        for _ in range(count):
            torch.cuda._sleep(1)

    @contextmanager
    def profile(self) -> Iterator[list[list[Activity]]]:
        """Fills the list on exit with what ran, cut before each `mark`. Every piece but the first starts with one."""
        pieces: list[list[Activity]] = [[]]
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
            yield pieces
            torch.cuda.synchronize()
        events = (event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA)
        for event in sorted(events, key=lambda event: event.time_range.start):
            if _MARK in event.name:
                pieces.append([])
            pieces[-1].append(Activity(event.name, event.time_range.start * 1e3, event.time_range.end * 1e3))
