"""What a kernel does, as far as its name says."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

# One of the two launches of a collective, or a kernel that may be either or both.
SEND, RECV, EITHER = "send", "recv", "either"
# One kernel that serves for dispatch and combine by turns.
BY_TURNS = "by turns"
# Kernels in which the ranks meet: before an exchange, or on either side of it.
NOTIFY, SYNC = "notify", "sync"
COMPUTE = "compute"

COLLECTIVE = r"all_?reduce|all_?gather|reduce_?scatter|all_?to_?all"


_OPS = {"allreduce": "all_reduce", "allgather": "all_gather", "reducescatter": "reduce_scatter"}
_OPS |= {"alltoall": "all_to_all", "sendrecv": "sendrecv"}
_OPS |= {name: name for name in ("broadcast", "barrier", "reduce", "gather", "scatter", "send", "recv", "coalesced")}


class Role(NamedTuple):
    """`op` is None for a communication kernel that may carry any."""

    op: str | None
    phase: str | None = None


_LIBRARY = re.compile(r"(nccl|rccl|msccl)(Dev|Sym\w*|pp|Generic|_main)?_?Kernel", re.IGNORECASE)
# Inductor names its kernels after their neighbours, collectives among them.
# So do libraries with the kernels that prepare a collective, or that follow it in its namespace.
_OWN = re.compile(
    r"(?!triton_)(?!.*(matmul|gemm|prepare|metadata|initialize|::(rms|layer)_?norm\w*$))"
    rf".*({COLLECTIVE}|cross_device_reduce)",
    re.IGNORECASE,
)

_OP = r"(?P<op>dispatch|combine)"
# DeepEP, and those who follow it: UCCL, Mooncake, Primus-Turbo, HybridEP, and NCCL's, RCCL's and NIXL's own.
_DEEP_EP = r"\b(\w*_ep|deepep|ep|uccl|mooncake|internode|intranode|internode_ll)::(\w+::)*"
_EXCHANGE = rf"{_DEEP_EP}(hybrid_|low_latency_|ll_)?{_OP}(_ll|_impl|_kernel|_v\d)*$"
# The first that matches holds. An op of None is the one in the name.
_EXPERT_KERNELS = [
    (re.compile(pattern, re.IGNORECASE), role)
    for pattern, role in (
        (rf"{_DEEP_EP}\w*notify\w*$", Role(NOTIFY)),
        (r"hybrid_ep::device_sync_kernel$|\bEp(Dispatch|Combine)SyncBarrier", Role(SYNC)),
        (rf"^(?=.*(_ll\b|\bll_|low_latency|nixl_ep|mooncake)).*{_EXCHANGE}", Role(None, EITHER)),
        (_EXCHANGE, Role(None)),
        (rf"\bnccl_ep_jit_ll_{_OP}_kernel", Role(None, EITHER)),
        (rf"\bnccl_ep_jit_ht_{_OP}_kernel", Role(None)),
        # TensorRT-LLM and FlashInfer, one-sided and two-sided.
        (rf"\bmoeA2A{_OP}\w*Kernel$", Role(None)),
        (r"\bmoeAllToAllKernel$", Role("all_to_all", BY_TURNS)),
        # Perplexity's pplx-garden, and AMD's MoRI.
        (rf"\ba2a_{_OP}_send_kernel$", Role(None, SEND)),
        (rf"\ba2a_{_OP}_recv_kernel$", Role(None, RECV)),
        (rf"\bEp{_OP}LowLatencyAsyncSend(Transfer)?(_|$)", Role(None, SEND)),
        (rf"\bEp{_OP}LowLatencyAsyncRecv(Transfer)?(_|$)", Role(None, RECV)),
        (rf"\bEp{_OP}(Intra|Inter)Node", Role(None)),
        # What these libraries run beside an exchange, on the GPU's own memory.
        (
            r"get_dispatch_layout|(dispatch_copy|combine_reduce)_epilogue|clean_low_latency|moeA2A(Prepare|Sanitize)"
            r"|\bEp(Dispatch|Combine)(\w*Copy|Sync|All)",
            Role(COMPUTE),
        ),
    )
]
# The last two template arguments of pplx-kernels say whether a launch sends and whether it receives.
_FLAG = r"(?:\(bool\))?(true|false|[01])"
_PPLX = re.compile(rf"(?:void )?(?:pplx::)?(?:::)?(dispatch|combine)Kernel<[^<>]*, ?{_FLAG}, ?{_FLAG}>")

_SUSPECT = re.compile(
    rf"(?!(void )?(triton_(poi|red|per|tem)_|at::native|cub::)).*({COLLECTIVE}|[nr]ccl|shmem|_ep::|deepep|a2a|p2p"
    r"|multimem|mega_?moe|userbuffers|lamport|barrier|(?<![a-z])(comm|send|recv|dispatch|rdma|nvl|exchange)(?![a-z])"
    r"|(moe|expert|token)\w*(dispatch|combine)|(dispatch|combine)_?(token|expert|moe)"
    r"|(?<!\w)(dispatch|combine)(_?kernel)?$|memcpy ptop|peer-to-peer)",
    re.IGNORECASE,
)


@lru_cache(maxsize=4096)
def op_named(text: str) -> str | None:
    """The operation in a name such as `c10d::_allgather_base_` or `ncclDevKernel_AllReduce_Sum`."""
    letters = re.sub(r"[^a-z]", "", text.lower())
    return next((op for word, op in _OPS.items() if word in letters), None)


def _plain(name: str) -> str:
    return name[:1000].replace("(anonymous namespace)", "").replace("<unnamed>", "")


def _demangled(name: str) -> str:
    """The namespaces and function of a C++ symbol, in which each part follows its length."""
    parts, rest = [], name[2:].lstrip("NL")
    while length := re.match(r"\d{1,3}", rest):
        end = length.end() + int(length[0])
        parts.append(rest[length.end() : end])
        rest = rest[end:]
    return "::".join(parts) or name


def function_of(name: str) -> str:
    """A kernel's name without its return type and arguments."""
    if name.startswith("_Z"):
        return _demangled(name[:1000])
    function = re.split(r"[<(]", _plain(name), maxsplit=1)[0]
    return function.removeprefix("void ").removesuffix(".kd").strip(": ")


@lru_cache(maxsize=4096)
def _known_role(name: str) -> Role | None:
    function = function_of(name)
    if pplx := _PPLX.match(_plain(name)):
        sends, receives = (flag in ("true", "1") for flag in pplx.groups()[1:])
        return Role(pplx[1], None if sends == receives else SEND if sends else RECV)
    for pattern, role in _EXPERT_KERNELS:
        if match := pattern.search(function):
            return role._replace(op=role.op or match["op"].lower())
    if _LIBRARY.search(function) or _OWN.match(function):
        return Role("all_reduce" if "cross_device_reduce" in function else op_named(function))
    return None


class KernelNames:
    """The kernels that we know, after those that the user names by a part of the name."""

    def __init__(self, given: Mapping[str, Role]) -> None:
        self._given, self.unused = given, dict.fromkeys(given)

    def given_role(self, name: str) -> Role | None:
        for text, role in self._given.items():
            if fnmatchcase(name[:1000].lower(), f"*{text.lower().replace('[', '[[]')}*"):
                self.unused.pop(text, None)
                return role
        return None

    def role(self, name: str) -> Role | None:
        return self.given_role(name) or _known_role(name)

    def is_suspect(self, name: str) -> bool:
        """Whether a kernel that is replayed as compute is named like communication."""
        role = self.role(name)
        return role.op != COMPUTE if role else bool(_SUSPECT.match(function_of(name)))
