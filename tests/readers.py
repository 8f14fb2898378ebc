"""Each reader of users' files with a sample that it accepts, for tests that damage the sample."""

import json
import re
from pathlib import Path

from profiler_traces import NCCL_SEND_RECV, layer

from fabricsim.api.traces import export_trace, import_trace
from fabricsim.compute.calibration import load_calibration
from fabricsim.compute.model import load_model
from fabricsim.compute.routing.counts import read_counts
from fabricsim.files.columns import Account
from fabricsim.files.text import read_text
from fabricsim.runtime.serving.request_files import read_requests
from fabricsim.runtime.traffic.flow_files import read_flows
from fabricsim.spec.layout import Graph
from fabricsim.spec.scenario import load_system, load_workload
from fabricsim.study.measured.benchmarks import read_benchmarks
from fabricsim.study.measured.json_logs import read_json_log
from fabricsim.study.measured.logs import read_log
from fabricsim.study.measured.series import Hints
from fabricsim.study.measured.tables import read_table
from fabricsim.topology.fault_traces import read_fault_trace
from fabricsim.topology.graph_files import read_graph
from fabricsim.traces.files import load_trace

STORED = Path(__file__).parent / "stored"

TOKEN = re.compile(rb'"[^"\n]*"|[\w.+/-]+|\[[^][{}]*\]|\{[^][{}]*\}')
ODD_TOKENS = [
    *b"0 -1 1 2 7 0.5 1e-320 1e400 1e999999999 NaN .nan -inf .inf 1,5".split(),
    *b"null true [] {} [[]] [0,0] [-1] [1,[2]] *a ~".split(),
    *(b"", b'""', b'"x"', b'"\\ud800"', b"\0", b"\xff", b"{a: 1}", b'{"a": 1}', b"9" * 19, b"9" * 5000, b"4294967296"),
    *(word.encode() for word in ("²", "٣", "~nobody")),
]


def _profile():
    profile = layer().op("c10d::send", 2000, 2, [[[512]]], ["TensorList"], ["", "", "1", "0"])
    profile.op("nccl:coalesced", 2006, 3).kernel(NCCL_SEND_RECV, 2020, 9, launch=2007)
    profile.op("_c10d_functional::all_to_all_single", 2100, 2, [[8, 2]], ["float"], ["", "[]", "[5, 1, 1, 1]"])
    profile.op("_c10d_functional::wait_tensor", 2103, 1, [[8, 2]], ["float"]).kernel("last", 2200, 1)
    return json.dumps(profile.data)


def _import(path):
    """What `import` writes must load."""
    summary = import_trace(path, path.with_name("imported.json"), dtype="bf16")
    try:
        load_trace(summary.path)
    except ValueError as error:
        raise AssertionError(error) from None
    return summary


def _trace(path):
    export_trace(path, path.parent / "chakra")
    return load_trace(path)


def _graph(path):
    return list(read_graph(Graph(kind="graph", file=path)).edges(data=True))


_CHAKRA = [
    {"Id": 1, "Name": "gemm", "NodeType": 4, "runtime": 5, "is_cpu_op": False, "data_deps": [], "ctrlDeps": [0]},
    {"Id": 2, "NodeType": 7, "data_deps": [1], "comm_type": 2, "comm_size": 64, "pg_name": "1", "comm_root": 0},
    {"Id": 3, "NodeType": 5, "data_deps": [2], "comm_dst": 1, "comm_size": 64, "comm_tag": 3, "stream": 2},
]
_CONFIG = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
_CONFIG |= {"intermediate_size": 256, "vocab_size": 1000, "num_local_experts": 8, "num_experts_per_tok": 2}
_CONFIG |= {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
_LOG = """# Collective test starting: all_reduce_perf
#  Rank  0 Group  0 Pid 1 on node01 device  0 [0x00] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid 2 on node01 device  1 [0x01] NVIDIA H100 80GB HBM3
#    size    count   type  redop  root    time  algbw  busbw #wrong    time  algbw  busbw #wrong
#     (B) (elements)                      (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)
  1000000   250000  float    sum    -1   20.00  50.00  50.00      0   20.00  50.00  50.00      0
  4000000  1000000  float    sum    -1   40.00 100.00 100.00      0   40.00 100.00 100.00      0
"""
_CALL = {"t": 0.5, "in": 128, "out": 8, "hash_ids": [1, 2], "api_time": 1.5, "think_time": 1}
_AGENT = {"id": "a", "block_size": 64, "requests": [_CALL, {"t": 2, "requests": [_CALL]}, _CALL | {"t": 9}]}
_BENCH = {"model_id": "meta-llama/Llama-3.1-8B", "completed": 2, "total_input_tokens": 90, "total_output_tokens": 9}
_BENCH |= {"input_lens": [40, 50], "output_lens": [4, 5], "start_times": [7.0, 8.5], "request_rate": 1.0}
_BENCH |= {"burstiness": 1.0, "max_concurrency": None, "mean_tpot_ms": 7.0, "mean_ttft_ms": 20.0}
_RESULT = {"size": 1000000, "count": 250000, "type": "float", "redop": "sum", "root": "    -1"}
_RESULT |= {"out_of_place": {"time": 20.0, "alg_bw": 50.0, "bus_bw": 50.0, "nwrong": 0.0}}
_DEVICE = {"rank": 0, "group": 0, "hostname": "node01", "device_info": "NVIDIA H100 80GB HBM3"}
_REPORT = {"args": ["./all_reduce_perf"], "config": {"ngpus": 2, "devices": [_DEVICE]}, "results": [_RESULT]}
_GRAPHML = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="r" for="edge" attr.name="rate" attr.type="string"/><key id="w" for="edge" attr.name="w" attr.type="int"/>
<graph edgedefault="undirected"><node id="gpu0"/><node id="gpu1"/>
<edge source="gpu0" target="gpu1"><data key="r">400 Gb/s</data><data key="w">1</data></edge></graph></graphml>
"""

# The name of a sample's file, to its reader and its content.
READERS = {
    "topology.yaml": (load_system, (STORED / "topology.yaml").read_text()),
    "serving.yaml": (lambda path: load_workload(path)[0], (STORED / "serving.yaml").read_text()),
    "flows.csv": (
        lambda path: read_flows(path, 8),
        "src,dst,size,start (us),class\n0,1,64 KiB,0,a\n2,1,1.5 MB,2.5,b\n",
    ),
    "flows.cm": (lambda path: read_flows(path, 8), "Nodes 8\nConnections 1\n0->5 id 1 start 0 size 4096\n"),
    "faults.csv": (read_fault_trace, "server,start_day,end_day,class\n0,1.5,2,GPU\n3,4,4.25,Cable\n"),
    "counts.csv": (lambda path: read_counts(path, 2, 2, 1), "layer,expert,count\n0,0,9\n0,1,1\n1,1,4\n"),
    "edges.txt": (_graph, "gpu0 switch0\ngpu1, switch0, 400 Gb/s, 50 ns\n"),
    "graph.graphml": (_graph, _GRAPHML),
    "requests.csv": (
        read_requests,
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:17:03.9,48,10\n2023-11-16 18:17:04,7,8\n",
    ),
    "requests.jsonl": (
        read_requests,
        '{"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n' * 2,
    ),
    "turns.jsonl": (
        read_requests,
        '{"session_id": "a", "timestamp": 0, "input_length": 50, "output_length": 5}\n'
        '{"session_id": "a", "delay": 900, "input_length": 9, "output_length": 5}\n',
    ),
    "agent.json": (read_requests, json.dumps(_AGENT)),
    "bench.json": (read_requests, json.dumps(_BENCH)),
    "config.json": (load_model, json.dumps(_CONFIG)),
    "nccl.log": (lambda path: read_log(str(path), read_text(path, 2**20), Hints(), Account()), _LOG),
    "nccl.json": (lambda path: read_json_log(path, read_text(path, 2**20), Hints(), Account()), json.dumps(_REPORT)),
    "measured.json": (
        lambda path: list(read_benchmarks(path, read_text(path, 2**20), "hgx-h100", Account())),
        json.dumps(_BENCH),
    ),
    "measured.csv": (
        lambda path: read_table(path, read_text(path, 2**20), Hints(), Account()),
        "system,nodes,ranks,library,op,bytes,time_us\nhgx-h100,1,8,nccl,all_reduce,1024,7.5\n",
    ),
    "calibration.json": (load_calibration, (STORED / "calibration.json").read_text()),
    "run.trace.json": (
        _trace,
        (STORED / "run.trace.json").read_text(),
    ),
    "profile.json": (_import, _profile()),
    "chakra.json": (_import, json.dumps({"workload_graph": _CHAKRA, "ngpus": 4})),
}
