"""Small PyTorch profiler traces, written as Kineto writes them. Times are in microseconds."""

NCCL_ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
NCCL_SEND_RECV = "ncclDevKernel_SendRecv(ncclDevKernelArgsStorage<4096ul>)"


def record(op, elements, ranks, dtype="BFloat16", group="0", **more):
    """What NCCL's kernels and `record_param_comms` carry."""
    sizes = {"Collective name": op, "In msg nelems": elements, "Out msg nelems": elements, "dtype": dtype}
    members = {"Group size": len(ranks), "Process Group Name": group, "Process Group Ranks": str(list(ranks))}
    return sizes | members | more


class Profile:
    def __init__(self, rank=0, world_size=4, groups=(), backend="nccl"):
        config = [
            {"pg_name": str(name), "ranks": list(ranks)} for name, ranks in enumerate([range(world_size), *groups])
        ]
        self.job = {"backend": backend, "rank": rank, "world_size": world_size, "pg_config": config}
        self.events = []

    def event(self, category, name, start, duration, thread=1, args=None):
        self.events.append(
            {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": thread, "ts": start, "dur": duration}
            | {"args": args or {}}
        )
        return self

    def runtime(self, name, start):
        return self.event("cuda_runtime", name, start, 1, args={"correlation": len(self.events) + 1})

    def kernel(self, name, start, duration, stream=7, launch=None, args=None, category="kernel"):
        self.runtime("cudaLaunchKernel", start - 5 if launch is None else launch)
        ids = {"device": 0, "stream": stream, "correlation": len(self.events)}
        return self.event(category, name, start, duration, stream, ids | (args or {}))

    def op(self, name, start, duration, dims=(), types=(), values=(), thread=1):
        category = "user_annotation" if name.startswith(("nccl:", "gloo:")) else "cpu_op"
        args = {"Input Dims": list(dims), "Input type": list(types), "Concrete Inputs": list(values)}
        return self.event(category, name, start, duration, thread, args)

    @property
    def data(self):
        devices = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
        return {
            "schemaVersion": 1,
            "deviceProperties": devices,
            "distributedInfo": self.job,
            "traceEvents": self.events,
        }


def layer(rank=0, world_size=4, ranks=None, gemm_us=100):
    """A GEMM, a 2 MiB all-reduce of 500 us on NCCL's stream, and a norm that waits for it."""
    profile, facts = Profile(rank, world_size), record("allreduce", 2**20, ranks or range(world_size))
    profile.kernel("gemm", 1000, gemm_us)
    profile.op("c10d::allreduce_", 1001, 20, [[[2**20]]], ["TensorList"])
    profile.event("cpu_op", "record_param_comms", 1002, 18, args=facts).runtime("cudaStreamWaitEvent", 1003)
    profile.op("nccl:all_reduce", 1005, 10, [[2**20]], ["c10::BFloat16"])
    profile.kernel(NCCL_ALL_REDUCE, 1000 + gemm_us, 500, stream=20, launch=1008, args=facts)
    return profile.runtime("cudaStreamWaitEvent", 1030).kernel("norm", 1502 + gemm_us, 10, launch=1035)


def graph(*kernels, rank=0, world_size=4, start=1000):
    """One launch of a CUDA graph. Each kernel is a name, a duration and perhaps its arguments."""
    profile = Profile(rank, world_size).runtime("cudaGraphLaunch", start - 20)
    for name, duration, *args in kernels:
        ids = {"device": 0, "stream": 7, "correlation": 1}
        profile.event("kernel", name, start, duration, 7, ids | (args[0] if args else {}))
        start += duration
    return profile


def found(summary):
    return [(each["op"], each["bytes"], each["ranks"]) for each in summary.collectives]


def warned(summary, *words):
    return any(all(word in warning for word in words) for warning in summary.warnings)
