"""A GPU for tests: kernels run on the CPU, and advance a clock by a known time."""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import torch

from fabricsim_kernels.capture.gpu import Activity

KERNEL_NS, HOST_NS, STAMP_NS = 5000, 2000, 3000


class StandIn:
    name, accelerator, software = "Stand-in", "h100-sxm", {"torch": "0"}
    device, memory_bytes, cache_bytes, has_fp8 = torch.device("cpu"), 2**30, 2**12, False

    def __init__(self):
        self.clock_ns, self.host_ns, self.pieces = 0, HOST_NS, [[]]

    def launch(self, name, time_ns):
        self.clock_ns += self.host_ns + time_ns
        self.pieces[-1].append(Activity(name, self.clock_ns - time_ns, self.clock_ns))

    def kernel(self, function, time_ns):
        def run(*operands):
            self.launch(function.__name__, time_ns)
            return function(*operands)

        return run

    def mark(self):
        self.pieces.append([])
        self.launch("mark", 700)

    def graph(self, run):
        def replay():
            self.host_ns = 0
            result = run()
            self.host_ns = HOST_NS
            return result

        return replay

    def cold_time_ns(self, run, seconds=None):
        start_ns = self.clock_ns
        run()
        return self.clock_ns - start_ns

    steady_time_ns = cold_time_ns

    def host_times_ns(self, run):
        stamps_ns = [self.clock_ns]
        run(lambda: stamps_ns.append(self.clock_ns))
        return [end - start for start, end in pairwise(stamps_ns)]

    def lap_times_ns(self, run):
        return [lap_ns + STAMP_NS for lap_ns in self.graph(partial(self.host_times_ns, run))()]

    @contextmanager
    def profile(self):
        self.pieces = [[]]
        yield self.pieces
