"""Traffic patterns and files of flows."""

import pytest
from fabrics import LINK_NS, PACKET_NS, SWITCH_NS, topology, traffic
from pytest import approx

import fabricsim as fs

FLOWS = [(0, 1, 4096, 0.0), (2, 3, 8192, 1.5e-6)]


def messages_of(file):
    return fs.run(topology(4), {"kind": "traffic", "file": file}).table("messages")


@pytest.mark.parametrize(
    "text",
    [
        "src,dst,size,start\n0,1,4 KiB,0\n2,3,8 KiB,1.5 us\n",
        "\ufeffMy flows\r\n\r\nSource;Destination;Size (bytes);Start (us)\r\n0;1;4096;0\r\n\r\n2;3;8192;1,5\r\n",
        "start_s\tsrc\tdst\tbytes\n0\tgpu0\tgpu1\t4096\n1.5e-6\tgpu2\tgpu3\t8192\n".encode("utf-16"),
        "Nodes 4\nConnections 2\n0->1 id 1 start 0 size 4096\n2->3 start 1500000 size 8192 id 2\n",
        "0->1 size 4096 B\n2->3 size 8192 start 1500000 ps\n",
    ],
    ids=["plain", "spreadsheet", "utf-16", "htsim", "htsim with its units"],
)
def test_every_form_of_a_file_gives_the_same_flows(write, text):
    messages = messages_of(write("flows.txt", text))
    assert list(messages[["src", "dst", "bytes", "start_s"]].itertuples(index=False, name=None)) == FLOWS
    assert list(messages["completion_s"] * 1e9) == approx([n * PACKET_NS + 2 * LINK_NS + SWITCH_NS for n in (2, 3)])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("src,dst,size\n0,1,4096\n", r"flows.txt:2: size: 4096 has no unit"),
        ("src,dst,size\n0,1,1 B\n0,4,1 B\n", r"flows.txt:3: dst: '4' is not a rank; use 0 to 3"),
        ("src,dst,size\n1,1,1 B\n", r"flows.txt:2: dst: is the sender itself"),
        ("src,dst,size\n", "holds no flows"),
        ("Nodes 4\n0->1 size 1\n\n1->2 size 4 KiB\n", r"flows.txt:4: .*not a plain flow"),
        ("Nodes 4\n0->1 size 1 # one\n1->2 0\n", r"flows.txt:3: .*not a plain flow"),
        ("Nodes 4\nTriggers 0\n1->2 start 0\n", r"flows.txt:3: .*not a plain flow"),
        ("Nodes 4\n0->1 trigger 1 size 4096\n", r"flows.txt:2: .*triggers and failures are not read"),
    ],
)
def test_a_wrong_file_of_flows_names_the_line(write, text, message):
    with pytest.raises(fs.InputError, match=message):
        messages_of(write("flows.txt", text))


def test_a_permutation_has_each_rank_send_and_receive_once():
    messages = traffic(topology(73), "permutation", seed=3).table("messages")
    assert sorted(messages["src"]) == sorted(messages["dst"]) == list(range(73))
    assert (messages["src"] != messages["dst"]).all()


def test_completion_percentiles_of_an_incast():
    summary = traffic(topology(102), "incast").to_dict()["messages"]["completion_s"]
    idle_ns = 2 * PACKET_NS + 2 * LINK_NS + SWITCH_NS
    assert [summary[name] * 1e9 for name in ("p50", "p99")] == approx([idle_ns + n * PACKET_NS for n in (50, 99)])


def test_a_file_with_too_many_flows_is_refused(write, monkeypatch):
    monkeypatch.setattr("fabricsim.runtime.traffic.flow_files.MAX_FLOWS", 2)
    with pytest.raises(fs.InputError, match="limit of 2 rows"):
        messages_of(write("flows.csv", "src,dst,size\n" + "0,1,4 KiB\n" * 3))
