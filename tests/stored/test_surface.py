"""A program written against a release keeps working: surface.txt lists what releases offered, and only grows."""

from surface import pinned, surface


def test_the_public_surface_is_pinned_and_whole():
    offered, promised = surface(), pinned()
    assert sorted(promised - offered) == [], "a release offered these: bring them back"
    assert sorted(offered - promised) == [], "if these are meant to be public, run `python tests/surface.py`"
