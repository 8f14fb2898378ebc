import pytest

from fabricsim.files.columns import Titles
from fabricsim.files.csv_files import read_csv
from fabricsim.spec.errors import InputError
from fabricsim.spec.units import parse_bytes


def table(text):
    return read_csv("f.csv", text, ["time", "tokens"], Titles())


@pytest.mark.parametrize(
    "text",
    [
        "time,tokens\n0.5,1200\n1234.25,7\n",
        "Requests of Monday\n\n TIME ; Tokens\n0,5;1200\n;\n1234,25;7",
        "sep=;\ntime;tokens;\n0,5;1.200;\n1.234,25;7;\n",
        'tokens,note,time\n"1,200","a, b",0.5\n7,,"1,234.25"\n',
        "# time\ttokens\n5e-1\t1 200\n# a note\n1\u202f234.25\t7.0\n",
        "```csv\ntime,tokens\n0.5,1200\n1234.25,7\n```\n",
        "time|tokens\n.5|1200\ntime|tokens\n1234.25|7\n",
    ],
)
def test_spellings_of_one_table(text):
    assert (table(text).numbers("time"), table(text).counts("tokens")) == ([0.5, 1234.25], [1200, 7])


def test_quantities_keep_their_units():
    assert table("time;tokens\n1;1,5 KiB\n").quantities("tokens", parse_bytes) == [1536]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time;tokens\n1,234;5\n", "f.csv:2: time: '1,234' is ambiguous"),
        ("time,tokens\n1,1.000\n", "f.csv:2: tokens: '1.000' is ambiguous"),
        ("title\ntime,tokens\n\n1,2\nnan,2\n", "f.csv:5: time: 'nan' is out of range"),
        ("time,tokens\n-1,2\n", "f.csv:2: time: '-1' is out of range"),
        ("time,Tokens\n1,2.5\n", "f.csv:2: Tokens: '2.5' is not a count"),
        ("time,tokens\n#DIV/0!,2\n", "f.csv:2: time: '#DIV/0!' is not a number"),
        ("time,tokens\n1\n", "f.csv:2: tokens: empty"),
        ("time,tokens\n1,1,200\n", "f.csv:2: has more cells"),
        ("title\ntime,tokns\n", "f.csv:2: no column 'tokens'"),
        ("time,tokens,Time\n", "'time' and 'Time' are one column"),
        ("", "f.csv:1: no header found"),
    ],
)
def test_refusals_name_the_line_and_column(text, message):
    with pytest.raises(InputError, match=message):
        table(text).numbers("time"), table(text).counts("tokens")
