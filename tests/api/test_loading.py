import json
from pathlib import Path

import pandas as pd
import pytest

import fabricsim as fs
from fabricsim.spec.document import leaves

STORED = Path(__file__).parents[1] / "whatif" / "stored"


def test_every_kind_loads_as_it_was_saved(views, tmp_path):
    for kind, view in views.items():
        view.save(tmp_path / kind)
        loaded = fs.load(tmp_path / kind)
        assert type(loaded) is type(view) and loaded.to_dict() == view.to_dict() and repr(loaded) == repr(view)
        assert [figure.to_json() for figure in loaded.figures()] == [figure.to_json() for figure in view.figures()]
    loaded = fs.load(tmp_path / "compare").runs[1]
    pd.testing.assert_frame_equal(loaded.table("links"), views["compare"].runs[1].table("links"))


def test_a_result_is_loaded_by_its_kind_and_keeps_the_version_that_made_it(views, write):
    for kind, view in views.items():
        data = view.to_dict()
        assert (data["kind"], data["version"]) == ("run" if kind == "serving" else kind, fs.__version__)
        # Without a kind, this key would make it a run.
        loaded = fs.load(write("result.json", {"breakdown_s": {}} | data | {"version": "0.0.7"}))
        assert type(loaded) is type(view) and loaded.to_dict() == data | {"version": "0.0.7"}


def test_the_header_is_neither_a_section_nor_a_metric(views, write):
    run = views["serving"]
    assert fs.load(write("result.json", run.to_dict())).sections.keys() == run.sections.keys()
    assert not {"format", "kind", "version"} & {*views["compare"].to_frame(), *views["sweep"].to_frame()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_output_loads_as_a_shell_saves_it(cli, write, encoding):
    text = cli("run", "sue-72", "pair", "--json")[1]
    assert fs.load(write("run.json", text.replace("\n", "\r\n").encode(encoding))).to_dict() == json.loads(text)


def test_tables_of_an_earlier_result_in_the_folder_are_not_taken(views, tmp_path):
    views["run"].save(tmp_path)
    fs.Result.from_dict(views["run"].to_dict()).save(tmp_path)
    assert fs.load(tmp_path).tables == {}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("result.json", "{", "not valid JSON"),
        ("result.json", [], "not a JSON object"),
        ("result.json", {"format": 2}, "upgrade"),
        ("result.json", {"format": 1}, "not a fabricsim result"),
        ("result.json", {"format": 1, "points": [3]}, "not a whole result"),
        ("result.json", {"format": 1, "kind": "forecast", "points": []}, "kind: 'forecast' is not a kind of result"),
        ("result.json", {"format": 1, "kind": ["run"]}, "is not a kind of result"),
        ("result.json", {"format": 1, "kind": "run", "points": []}, "not a whole result"),
        ("tables.json", {"format": 1, "tables": ["../links"]}, "outside the folder"),
        ("tables.json", {"format": 1, "tables": ["gone"]}, "gone.parquet: cannot be read"),
    ],
)
def test_damage_is_named(views, write, tmp_path, name, content, message):
    write("result.json", views["run"].to_dict())
    write(name, content)
    with pytest.raises(fs.InputError, match=message):
        fs.load(tmp_path)


@pytest.mark.parametrize("path", sorted(STORED.iterdir()), ids=lambda path: path.stem)
def test_studies_stored_in_format_1_open_whole(path):
    """These files stand for what users keep. Add to them for a new format, and never write them again."""
    loaded = fs.load(path)
    stored = json.loads(path.read_text())
    assert dict(leaves(stored)).keys() <= dict(leaves(loaded.to_dict())).keys()
    assert (loaded.to_dict()["kind"], loaded.to_dict()["version"]) == (path.stem, "0.1.0")
    assert loaded.plot().data and repr(loaded)
