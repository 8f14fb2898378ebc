"""What a file of requests is taken to mean, and what is said of it."""

import json
from pathlib import Path

import pytest

import fabricsim as fs
from fabricsim.runtime.serving.request_files import read_requests
from fabricsim.spec.errors import InputError


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def request(prompt=64, output=4, **keys):
    return {"input_length": prompt, "output_length": output, **keys}


@pytest.fixture
def read(write):
    return lambda text, **options: read_requests(Path(write("r.txt", text)), **options)


@pytest.fixture
def serve(write):
    def run(text, **keys):
        requests = {"file": str(write("r.txt", text)), **keys}
        return fs.run("hgx-h100", {"kind": "serving", "model": "llama-3.1-8b", "requests": requests})

    return run


def timed(title, times, **keys):
    return lines(*(request(**{title: time}, **keys) for time in times))


@pytest.mark.parametrize(
    ("text", "last_s", "doubted"),
    [
        (timed("timestamp", [0, 3000, 6000]), 6, False),
        (timed("timestamp", [0.25, 3.25, 6.25], chat_id=1, parent_chat_id=-1), 6, False),
        (timed("timestamp", [0.25, 3.25, 6.25]), 6, True),
        (timed("timestamp", [0.25, 3000.5, 6000.25]), 6, True),
        (timed("timestamp", [0, 3, 6]), 0.006, True),
        (timed("timestamp", [0, 30, 60]), 0.06, True),
        ("timestamp,input_length,output_length\n0,9,1\n60,9,1\n", 60, True),
        ("time_ms,isl,osl\n900,9,1\n200,9,1\n700,9,1\n", 0.7, True),
        ("arrival_timestamp,prompt_size,token_size\n0.5,9,1\n6.5,9,1\n", 6, False),
        (lines(*({"created": 1_730_000_000 + s, "usage": request()} for s in (0, 6))), 6, False),
        (timed("arrival_time_ns", [0, 6 * 10**9]), 6, False),
        (timed("timestamp_ms", [1_700_000_000, 1_700_000_006]), 0.006, True),
        ("start_time,isl,osl\n0,9,1\n6,9,1\n", 6, False),
        ("Start time (ms),isl,osl\n0,9,1\n6000,9,1\n", 6, False),
        ("timestamp,isl,osl\n0,9,1\n6000,9,1\n", 6000, True),
        ("timestamp,isl,osl\n2024/2/1 23:59:57,9,1\n2024/2/2 00:00:03,9,1\n", 6, False),
    ],
)
def test_the_unit_of_times(read, text, last_s, doubted):
    rows = read(text)
    assert rows.arrival_s[-1] == pytest.approx(last_s)
    assert bool(rows.account.warnings) == doubted


def test_a_clear_title_wins_and_the_other_is_named(read):
    rows = read("start_time,arrival_ms,isl,osl,user\n0,0,9,1,a\n70,6000,9,1,b\n")
    assert rows.arrival_s[-1] == 6
    assert "arrival_ms as arrival (ms)" in rows.account.notes[0]
    assert "not used: start_time, user" in rows.account.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "when,a,b,time\n0,9,1,5\n6000,8,2,5\n",
        lines({"when": 0, "a": 9, "b": 1, "time": 5}, {"when": 6000, "a": 8, "b": 2, "time": 5}),
    ],
)
def test_any_column_can_be_mapped(read, text):
    columns = {"arrival_ms": "when", "prompt_tokens": "a", "output_tokens": "b"}
    rows = read(text, columns=columns)
    assert (list(rows.arrival_s), list(rows.prompt_tokens), list(rows.output_tokens)) == ([0, 6], [9, 8], [1, 2])
    assert read(text, columns=columns | {"arrival_ms": "none"}).arrival_s is None
    with pytest.raises(InputError, match="no column 'wen'; did you mean 'when'"):
        read(text, columns=columns | {"arrival_ms": "wen"})
    with pytest.raises(InputError, match="'when' is not read"):
        read(text, columns={"when": "arrival_ms"})


@pytest.mark.parametrize("last", ["Total,200,8", "mean,100,4", "#3,50,2"])
def test_rows_that_are_not_requests_are_named(read, last):
    rows = read(f"id,prompt_tokens,output_tokens\n1,100,4\n2,100,4\n{last}\n")
    assert len(rows.prompt_tokens) == 2
    assert "left out line 4" in rows.account.warnings[0]


def test_a_label_of_totals_in_any_column(read):
    assert list(read("isl,osl,id\n70,3,1\n100,4,2\n9,9,TOTAL\n").prompt_tokens) == [70, 100]
    assert list(read("isl,osl,kind\n70,3,chat\n100,4,total\n9,9,sum\n").prompt_tokens) == [70, 100, 9]


@pytest.mark.parametrize(
    "text",
    [
        "isl,osl\n1.480E+03,1\n",
        "isl;osl\n1,480E+03;1\n",
        f"```json\n// Monday\n{lines(request(1480))}```\n",
    ],
)
def test_exponents_fences_and_comments(read, text):
    assert list(read(text).prompt_tokens) == [1480]


def test_columns_are_mapped_from_the_command_line_and_from_a_workload(cli, write, serve):
    text = "when,a,b,session\n0,100,4,s\n6,200,4,s\n"
    columns = {"arrival_ms": "when", "prompt_tokens": "a", "output_tokens": "b", "session": "none"}
    table = serve(text, columns=columns).tables["requests"]
    assert (list(table["arrival_s"]), list(table["prompt_tokens"])) == ([0, 0.006], [100, 200])
    settings = [f"--set=requests.columns.{ours}={theirs}" for ours, theirs in columns.items()]
    output = cli("run", "hgx-h100", "llama-70b-chat", "--set", f"requests.file={write('m.csv', text)}", *settings)[1]
    assert "when as arrival (ms), a as prompt_tokens, b as output_tokens" in output


def test_a_vague_title_over_something_else(read):
    rows = read("t,isl,osl\nchat,7,3\n")
    assert (rows.arrival_s, "not used: t;" in rows.account.warnings[0]) == (None, True)


def test_an_empty_column_is_named(read):
    assert read("time,isl,osl\n,7,3\n").account.warnings == ["r.txt: time is empty in every row"]


def test_totals_with_no_label_are_doubted(read):
    assert "r.txt:4: its lengths are the sums" in read("isl,osl\n70,3\n100,4\n170,7\n").account.warnings[0]


@pytest.mark.parametrize("size", [1, 16, 48, 100, 512, 1024])
@pytest.mark.parametrize("partial", [0, 1])
def test_the_size_of_blocks_follows_from_their_count(read, size, partial):
    prompts = [size * blocks + extra * size // 4 for blocks, extra in ((150, 1), (70, 3), (9, 2), (33, 0))]
    text = lines(*(request(n, hash_ids=list(range((n + partial * (size - 1)) // size))) for n in prompts))
    assert read(text).block_tokens == size


def test_blocks_that_do_not_fit_their_prompts(read):
    with pytest.raises(InputError, match="too many for blocks of 64 tokens"):
        read(lines(request(64, hash_ids=[1, 2, 3, 4])), block_tokens=64)
    rows = read(lines(request(900, hash_ids=[1]), request(9000, hash_ids=[1, 2]), request(2000, hash_ids=[1, 2, 3])))
    assert rows.block_tokens == 512
    assert "names only the start" in rows.account.warnings[0]


def test_small_blocks_share_only_their_tokens(serve):
    ids = [[0, 1, 2, 3, *range(start, start + 12)] for start in (100, 200)]
    table = "timestamp,input_length,output_length,hash_ids\n" + f'0,256,2,"{ids[0]}"\n5000,256,2,"{ids[1]}"\n'
    result = serve(table)
    assert result.sections["serving"]["cached_tokens"] == 4 * 16
    assert "blocks of 16 tokens" in result.to_dict()["read_as"][0]


def ends_s(result):
    table = result.tables["requests"]
    return table["arrival_s"] + table["latency_s"]


CHAT = lines(
    *(request(480, 32, session_id="a"), request(50, 9, session_id="b")),
    *(request(96, 32, session_id="a", delay=30_000), request(96, 32, session_id="a", delay=2000)),
)


def test_turns_wait_and_add_to_their_conversation(serve):
    result = serve(CHAT)
    table, ends = result.tables["requests"], ends_s(result)
    assert list(table["arrival_s"]) == pytest.approx([0, 0, ends[0] + 30, ends[2] + 2])
    assert list(table["prompt_tokens"]) == [480, 50, 608, 736]
    # All but the last block of the prompt and answer before.
    assert 512 + 640 - 32 <= result.sections["serving"]["cached_tokens"] <= 512 + 640
    assert list(serve(CHAT, history="included").tables["requests"]["prompt_tokens"]) == [480, 50, 96, 96]


def test_a_user_holds_a_whole_conversation_and_a_rate_starts_them(serve):
    result = serve(CHAT, concurrency=1)
    assert result.tables["requests"]["arrival_s"][1] == pytest.approx(ends_s(result)[3])
    result = serve(CHAT, rate="6/min", burstiness=0, count=3)
    assert list(result.tables["requests"]["arrival_s"]) == pytest.approx([0, 10, ends_s(result)[0] + 30])


def test_a_turn_keeps_its_own_time_unless_its_parent_still_runs(serve):
    keys = [(0, -1, 0.0), (1, 0, 0.001), (2, 0, 9.0)]
    result = serve(lines(*(request(chat_id=own, parent_chat_id=parent, timestamp=s) for own, parent, s in keys)))
    assert list(result.tables["requests"]["arrival_s"]) == pytest.approx([0, ends_s(result)[0], 9])


def test_sessions_with_tool_calls(read):
    calls = [{"input_toks": n, "output_toks": 5, "tool_duration_ns": ns} for n, ns in ((50, 2 * 10**9), (90, 0))]
    flat = {"input_toks": 7, "output_toks": 1, "arrival_time_ns": 0}
    rows = read(lines({"session_id": "s", "arrival_time_ns": 10**9, "sub_requests": calls}, flat))
    assert (list(rows.arrival_s), list(rows.turns.after), list(rows.turns.delay_s)) == (
        [0, 1, 1],
        [-1, -1, 1],
        [0, 0, 2],
    )
    assert list(rows.turns.prompt_tokens) == [7, 50, 90]


def call(t, tokens, **keys):
    return {"t": t, "in": tokens, "out": 2, "hash_ids": list(range(tokens // 64)), **keys}


@pytest.mark.parametrize("inner_s", [0.5, 2.5])
def test_an_agents_calls_and_subagents(read, inner_s):
    subagent = {"type": "subagent", "t": 2, "requests": [call(inner_s, 64)]}
    calls = [call(0, 128, api_time=1.5), call(1, 64, api_time=60), subagent, call(4, 192, think_time=2.5)]
    rows = read(json.dumps({"id": "s", "block_size": 64, "requests": calls}, indent=1))
    assert (list(rows.arrival_s), list(rows.turns.after)) == ([0, 1, 2.5, 4], [-1, -1, 0, 0])
    assert (rows.turns.delay_s[3], rows.turns.also_after) == (2.5, {3: [2]})


def test_an_agent_waits_for_the_subagents_that_had_ended(serve):
    ended, running = (
        {"t": 0, "requests": [call(0, 64, api_time=time_s) | {"out": out}]} for time_s, out in ((0, 12), (9, 40))
    )
    session = {"block_size": 64, "requests": [call(0, 128), ended, running, call(0, 192)]}
    table = serve(json.dumps(session), concurrency=1).table("requests")
    ends_s = table["arrival_s"] + table["latency_s"]
    assert ends_s[0] < ends_s[1] == pytest.approx(table["arrival_s"][3]) and ends_s[3] < ends_s[2]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"requests": [request(arrival_s=0), request(arrival_s=1)]}),
        json.dumps({"data": [request(arrival_s=0), request(arrival_s=1)]}),
        "turn_id,arrival_s,isl,osl\n0,0,9,1\n0,1,9,1\n",
    ],
)
def test_requests_that_are_no_conversation_wait_for_none(read, text):
    assert (read(text).turns, list(read(text).arrival_s)) == (None, [0, 1])


def test_text_in_place_of_lengths_is_named(read):
    with pytest.raises(InputError, match=r"holds text in 'conversations'.*tokenizer"):
        read(json.dumps([{"id": "a", "conversations": [{"from": "human", "value": "hi"}]}]))


def test_a_folder_of_sessions_is_read_by_runs_and_studies(write, tmp_path):
    for name, tokens in (("a.json", 128), ("b.json", 192), ("notes.txt", 64)):
        write(f"traces/{name}", json.dumps({"block_size": 64, "requests": [call(0, tokens)]}))
    workload = {"kind": "serving", "model": "llama-3.1-8b", "requests": {"file": str(tmp_path / "traces")}}
    for run in (fs.run("hgx-h100", workload).to_dict(), *fs.sweep("hgx-h100", workload, {"gpus": [1]}, jobs=1).runs):
        assert (run["serving"]["prompt_tokens"], run["serving"]["cached_tokens"]) == (320, 0)
        assert any("not notes.txt" in each for each in run["warnings"])
    write("traces/c.json", "{}")
    with pytest.raises(InputError, match=r"c\.json:1: no key"):
        fs.run("hgx-h100", workload)


@pytest.mark.parametrize(("scope", "cached"), [("local", 0), ("global", 128)])
def test_sessions_share_blocks_only_if_their_ids_are_global(serve, scope, cached):
    sessions = [{"block_size": 64, "hash_id_scope": scope, "requests": [call(t, n)]} for t, n in ((0, 128), (4, 192))]
    assert serve(lines(*sessions)).sections["serving"]["cached_tokens"] == cached


BENCH = {"completed": 2, "total_input_tokens": 1000, "total_output_tokens": 40, "request_rate": 0.5, "burstiness": 1e13}


def test_a_benchmarks_result(read, serve):
    lists = {"input_lens": [400, 500, 600], "output_lens": [10, 0, 30], "start_times": [10.0, 11.0, 12.5]}
    rows = read(json.dumps(BENCH | lists | {"request_rate": "inf", "max_concurrency": 2}))
    assert (list(rows.prompt_tokens), list(rows.arrival_s)) == ([400, 600], [0, 2.5])
    assert "requests.concurrency=2" in rows.account.warnings[0]
    table = serve(json.dumps(BENCH)).tables["requests"]
    assert (list(table["prompt_tokens"]), list(table["arrival_s"])) == ([500, 500], [0, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(BENCH, BENCH), "more than one result"),
        (lines(BENCH | {"input_lens": [1], "output_lens": []}), "differ in length"),
        (lines(BENCH | {"completed": 10**9}), "limit of 5,000,000"),
        (lines(request(), request(timestamp=5)), ":1: timestamp: empty"),
        (lines(request(arrival_s=1), request(arrival_ms=5)), "use one title"),
        ("time,isl,osl\n2024-01-01 10:00,5,1\nnow,5,1\n", "'now' is not a time"),
        ("time,isl,osl\n01/13/2024 10:00,5,1\n14/01/2024 10:00,5,1\n", ":3: time: '14/01"),
        ('{"t": 0, "requests": [' * 20 + "{}" + "]}" * 20, "limit of 16"),
    ],
)
def test_what_is_refused(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_options_that_do_nothing_are_named(read):
    warnings = read(lines(request(delay=5)), block_tokens=16, history="added").account.warnings
    assert ["block_tokens is not used" in warnings[0], "delay, requests.history" in warnings[1]] == [True, True]
