import sys
from pathlib import Path

import pytest

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))


def test_every_notebook_runs_top_to_bottom_and_draws(tmp_path, monkeypatch):
    """One kernel serves them all, and forgets its names between them: its imports cost more than the runs."""
    monkeypatch.setenv("FABRICSIM_QUICK", "1")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    whole, owners = nbformat.v4.new_notebook(), []
    for path in NOTEBOOKS:
        cells = [nbformat.v4.new_code_cell("%reset -f"), *nbformat.read(path, as_version=4).cells]
        whole.cells += [nbformat.from_dict(cell | {"id": f"{path.stem}-{n}"}) for n, cell in enumerate(cells)]
        owners += [path.name] * len(cells)
    client = nbclient.NotebookClient(whole, timeout=120, resources={"metadata": {"path": str(tmp_path)}})
    # nbclient would answer for the sliders' Output widget, and its messages can race with the next cell's.
    client.widget_registry = {}
    client.execute()
    drew = {
        owner
        for owner, cell in zip(owners, whole.cells, strict=True)
        for output in cell.get("outputs", ())
        if "application/vnd.plotly.v1+json" in output.get("data", {})
    }
    assert drew == {path.name for path in NOTEBOOKS} and len(drew) >= 7
    assert "points failed" not in nbformat.writes(whole)
    # An error under a slider is shown, and does not fail its cell.
    (sliders,) = (cell for cell in whole.cells if "interact(" in cell.source)
    assert "error" not in [output.output_type for output in sliders.outputs]
    assert any("on NVLink" in output.get("text", "") for output in sliders.outputs)
