"""However a file is damaged, it is read or refused with a message, and never crashes its reader."""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from readers import ODD_TOKENS, READERS, STORED, TOKEN

from fabricsim.api.traces import export_trace, import_trace
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import parse_bytes, parse_rate_Bps, parse_time_ps

quick = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


@st.composite
def damaged(draw, content):
    for _ in range(draw(st.integers(1, 2))):
        if (spans := [match.span() for match in TOKEN.finditer(content)]) and draw(st.integers(0, 3)):
            (start, end), new = draw(st.sampled_from(spans)), draw(st.sampled_from(ODD_TOKENS))
        else:
            start = draw(st.integers(0, len(content)))
            end, new = draw(st.sampled_from([start, start + 1, len(content)])), draw(st.binary(max_size=3))
        content = content[:start] + new + content[end:]
    return content


def survives(read, path, content):
    path.write_bytes(content)
    read(path)

    @quick
    @given(damaged(content))
    def check(changed):
        path.write_bytes(changed)
        try:
            read(path)
        except InputError as error:
            assert str(error).strip()

    check()


@pytest.mark.filterwarnings("ignore:No key type")
@pytest.mark.parametrize("name", READERS)
def test_text_files(name, tmp_path):
    read, content = READERS[name]
    survives(read, tmp_path / name, content.encode())


def test_chakra_protobuf(tmp_path):
    content = export_trace(STORED / "run.trace.json", tmp_path).files[0].read_bytes()
    survives(lambda path: import_trace(path, tmp_path / "out.json"), tmp_path / "damaged.et", content)


@settings(quick, max_examples=200)
@given(st.text("0123456789.,_eE+- kKMGibBnsµ/", max_size=12))
def test_a_quantity_is_refused_or_lies_in_range(text):
    for parse in (parse_bytes, parse_time_ps, parse_rate_Bps):
        with suppress(ValueError):
            assert 0 <= parse(text) <= 2**60
