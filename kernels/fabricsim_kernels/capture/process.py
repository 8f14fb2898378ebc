"""Gives each capture a process that has not used the GPU.

After other work, a step of small kernels is at times slower by 0.4 us a kernel, and a profiler slows eager launches for
good. A new process has always shown the shorter time.
"""

from collections.abc import Callable, Sequence

import torch
from loky import ProcessPoolExecutor

from fabricsim.traces.format import Trace
from fabricsim_kernels.builtin import SHIPPED
from fabricsim_kernels.registry import registered

# It takes notes for the trace.
Job = Callable[[Sequence[str]], Trace]

_USED = (
    "your own kernels keep this capture in a process that has used the GPU, where small kernels may take 0.4 us longer "
    "each; `fabricsim capture --plugin` starts a new one"
)


def used_device() -> int | None:
    return torch.cuda.current_device() if torch.cuda.is_initialized() else None


def _on(device: int, job: Job) -> Trace:
    if torch.cuda.is_available():
        torch.cuda.set_device(device)
    return job(())


def in_fresh_process(job: Job) -> Trace:
    if (device := used_device()) is None:
        return job(())
    # They may hold compiled code or tensors, which cannot move to another process.
    if any(each not in SHIPPED for each in registered()):
        return job([_USED])
    torch.cuda.empty_cache()
    with ProcessPoolExecutor(1) as process:
        trace: Trace = process.submit(_on, device, job).result()
    return trace
