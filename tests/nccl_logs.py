"""Made-up output of nccl-tests."""

from fabricsim.files.columns import Account
from fabricsim.study.measured.logs import read_log
from fabricsim.study.measured.series import Hints

HEADER = "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong\n"
TIMES_US = {2**20: 30.0, 2**24: 120.0, 2**30: 4000.0}


def log(ranks=8, name="", listed=True, shards=1, columns="sum -1", factor=None, times_us=TIMES_US):
    factor = factor or 2 * (ranks - 1) / ranks
    text = (f"# Collective test starting: {name}_perf\n" if name else "") + "# nThread 1 nGpus 1\n"
    for rank in range(ranks * listed):
        text += f"#  Rank {rank} Group 0 Pid 1 on host{rank // 8} device {rank % 8} [0x1b] NVIDIA H100 80GB HBM3\n"
    text += HEADER
    for size, time_us in times_us.items():
        algbw = size / time_us / 1e3
        figures = f"{time_us:.2f} {algbw:.2f} {algbw * factor:.2f}"
        text += f"{size} {size // 4 // shards} float {columns} {figures} 0 1.0 1.0 1.0 0\n"
    return text


def read(text, **hints):
    account = Account()
    found = read_log("run.log", text, Hints(**hints), account)
    return [(each.op, each.ranks, each.nodes) for each in found], account.warnings
