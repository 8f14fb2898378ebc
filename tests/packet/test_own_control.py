"""A congestion control as one file of hooks."""

import pytest
from fabrics import topology, traffic
from pytest import approx

import fabricsim as fs
from fabricsim.packet.core import dcqcn, nscc

KEY = "fabric.transport.congestion_control"
FIXED_RATE = """
class Path:
    share: float = 0.5

def start(flow, path, feedback):
    flow.rate_Bps = path.share * path.line_Bps
"""


def incast(control, gpus=9, **transport):
    system = topology(gpus, flow_control="pfc", transport={"kind": "selective"} | transport)
    return traffic(system, "incast", 2**21, **{KEY: control})


def test_a_hook_sets_the_rate_and_a_setting_changes_it(write):
    path = write("fixed.py", FIXED_RATE)
    for control, share in ((fs.congestion_control(path), 0.5), (fs.congestion_control(path, share=0.1), 0.1)):
        assert incast(control, 2).time_s == approx(512 * 41.6e-9 / share + 800e-9, rel=0.003)


def test_a_window_gives_that_many_bytes_a_round_trip(write):
    code = "class Flow:\n    window_bytes = 16384\n    acks: int\n"
    code += "def on_ack(flow, path, feedback):\n    flow.acks += 1\n"
    result = incast(fs.congestion_control(write("window.py", code)), 2, ack_spacing="4 KiB")
    assert result.time_s == approx(128 * (1600 + 2 * 41.6 + 2 * 0.64) * 1e-9, rel=0.01)


def test_the_package_s_own_files_give_the_same_result_as_a_user_s():
    for kind, module in (("dcqcn", dcqcn), ("nscc", nscc)):
        built_in, own = incast(kind), incast(fs.congestion_control(module.__file__))
        assert (own.time_s, own.network) == (built_in.time_s, built_in.network)
        assert own.time_s != incast("none").time_s


def test_it_runs_in_a_study_and_fast_sees_an_edit(write, tmp_path):
    system = topology(4, flow_control="pfc", transport="go-back-n")

    def time_s(code):
        control = fs.congestion_control(write("fixed.py", code))
        return fs.collective(system, op="send_recv", sizes="4MiB", library="ideal", set={KEY: control}).to_frame()[
            "time_s"
        ][0]

    assert time_s(FIXED_RATE.replace("0.5", "0.25")) == approx(2 * time_s(FIXED_RATE), rel=0.01)
    changes = {KEY: fs.congestion_control(tmp_path / "fixed.py"), "size": "4 MiB"}
    swept = fs.sweep(system, "pair", {f"{KEY}.settings.share": [0.5, 0.25]}, set=changes, out=tmp_path / "out")
    assert swept.runs[1]["time_s"] == approx(2 * swept.runs[0]["time_s"], rel=0.01)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def on_ack(flow, path, feedback):\n    1 / 0\n", r"bad.py:2: ZeroDivisionError"),
        ("def on_ack(flow, path, feedback):\n    flow.cwnd = 3\n", r"bad.py:2: .*cwnd.*declare it"),
        ("def start(flow, path, feedback):\n    flow.window_bytes = float('nan')\n", r"start left window_bytes = nan"),
        ("def on_akc(flow, path, feedback): ...\n", r"on_akc: no such hook; did you mean 'on_ack'"),
        ("def on_ack(flow): ...\n", r"def on_ack\(flow, path, feedback\)"),
        ("class Flow:\n    seen: list\ndef start(a, b, c): ...\n", r"Flow.seen: must be a number"),
        ("x = (\n", r"bad.py:1: SyntaxError"),
        ("", "has no hook"),
    ],
)
def test_a_mistake_is_named_with_its_line(write, code, message):
    with pytest.raises(fs.InputError, match=message):
        incast(fs.congestion_control(write("bad.py", code)))


def test_an_unknown_setting_is_refused(write):
    with pytest.raises(fs.InputError, match="no setting 'shar'; did you mean 'share'"):
        fs.congestion_control(write("fixed.py", FIXED_RATE), shar=1)


def test_a_scenario_file_cannot_name_code(write):
    with pytest.raises(fs.InputError, match="must come from Python"):
        incast({"kind": "custom", "code": write("fixed.py", FIXED_RATE)})
