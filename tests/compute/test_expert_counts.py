import json

import numpy as np
import pytest
from token_routing import counts_csv, make_router

from fabricsim.spec.errors import InputError

COUNTS = [[4000, 2000, 1000, 1000], [1000, 1000, 3000, 3000]]
CHANCES = [[1, 0.5, 0.25, 0.25], [0.25, 0.25, 0.75, 0.75]]
ZEROS = [0, 0, 0, 0]


def router_of(path, layers=2, **keys):
    return make_router(2, model=(4, 2, 1, 1), layers=layers, expert_load=path, **{"expert_drift": 0} | keys)


@pytest.mark.parametrize(
    "content",
    [
        counts_csv(COUNTS),
        counts_csv(COUNTS, first_layer=3),
        counts_csv([ZEROS, ZEROS, *COUNTS]),
        counts_csv(COUNTS).replace("\n", "\r\n").encode("utf-16"),
        "Expert load\n\nLayer;Expert 0;Expert 1;Expert 2;Expert 3\n9;0,125;0,125;0,375;0,375\n3;0,5;0,25;0,125;0,125\n",
        ',layer_id,3,2,1,0,total\n0,3,"1,000","1,000","2,000","4,000",8000\n1,4,3000,3000,1000,1000,8000\n',
        json.dumps({"logical_count": [ZEROS, *COUNTS], "rank": 0}),
        json.dumps({"logical_count": [[COUNTS[0], ZEROS], [ZEROS, COUNTS[1]]]}),
    ],
)
def test_counts_as_people_and_engines_save_them(content, write):
    router = router_of(write("load.txt", content), skew=3)
    assert router.chances(0) == pytest.approx(np.array(CHANCES))
    assert all("columns not used: total" in warning for warning in router.warnings)


@pytest.mark.parametrize(
    ("content", "layers", "chances", "warning"),
    [
        (counts_csv(COUNTS), 4, [CHANCES[0]] * 2 + [CHANCES[1]] * 2, "each was repeated"),
        (counts_csv(COUNTS), 1, CHANCES[:1], "the first 1 were used"),
        ("layer,e0,e1,e2,e3\n3,3,1,0,0\n3,1,1,1,1\n", 1, CHANCES[:1], "2 rows for 1 layers"),
        (counts_csv([[100, 2, 1, 1]]), 1, CHANCES[:1], "top-2 routing cannot give"),
    ],
)
def test_every_liberty_with_a_file_is_warned_of(content, layers, chances, warning, write):
    router = router_of(write("load.csv", content), layers)
    assert router.chances(0) == pytest.approx(np.array(chances))
    assert len(router.warnings) == 1 and warning in router.warnings[0] and "load.csv" in router.warnings[0]


def test_an_expert_that_was_never_picked_is_never_read(write):
    rows, read = router_of(write("load.csv", counts_csv([[5, 0, 3, 2]])), 1).draw(0, 50, 1000)
    assert (rows == 1000).all() and (read == [1, 2]).all()


def test_drift_comes_on_top_of_a_recording(write):
    path = write("load.csv", counts_csv([[7] * 256] * 20))
    assert np.log(make_router(layers=20, expert_load=path).chances(0)).std() == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", counts_csv([[1, 2, 3, 4, 5]]), r"a.csv:2: has counts for 5 experts, and the model has 4"),
        ("a.csv", "layer,e0,e1,e2,e7\n0,1,1,1,1\n", r"a.csv:2: no column 'e3'"),
        ("a.csv", "layer,e0,e1,e2,e3\n0,1,1,1,1\n1,1,-1,1,1\n", r"a.csv:3: e1: '-1' is out of range"),
        ("a.csv", "layer,e0,e1,e2,e3\n0,1,1,1\n", r"a.csv:2: e3: empty"),
        ("a.csv", "layer,e0,e1,e2,e3\n0,1,1,1,1\nlast,1,1,1,1\n", r"a.csv:3: layer: 'last' is not a number"),
        ("a.csv", "layer,e0,e1,e2,e3\n", "no rows"),
        ("a.csv", "1,2,3,4\n", "no header found"),
        ("a.csv", counts_csv([ZEROS]), "every count is 0"),
        ("a.csv", counts_csv([[1e308] * 4]), "too large"),
        ("a.json", {"physical_to_logical_map": [[0, 1, 2, 3]]}, "logical_count: missing"),
        ("a.json", {"logical_count": [[1, 2, 3]]}, "has counts for 3 experts"),
        ("a.json", {"logical_count": [[1, 2, 3, 4], [1]]}, "differ in length"),
        ("a.json", {"logical_count": [[1, 2, None, 4]]}, "must be lists of numbers"),
        ("a.json", {"logical_count": [1, 2, 3, 4]}, "must be lists of numbers"),
        ("a.json", {"logical_count": [[1, 2, -3, 4]]}, r"logical_count\[0\]\[2\]: is negative"),
        ("a.json", [[1, 2, 3, 4]], "not a JSON object"),
        ("a.json", "// counts\n{}", "a.json:1: not valid JSON"),
        ("a.pt", b"PK", "save the counts as JSON"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(name, content, message, write):
    with pytest.raises(InputError, match=message):
        router_of(write(name, content))


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"absent\.csv"):
        router_of(tmp_path / "absent.csv")
