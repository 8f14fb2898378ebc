import os
from pathlib import Path

import numpy as np
import pytest

from fabricsim.runtime.serving.request_files import read_requests
from fabricsim.runtime.serving.requests import RequestLoad
from fabricsim.spec.errors import InputError
from fabricsim.spec.scenario import load_workload

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"


def load(**keys):
    workload, document = load_workload("llama-70b-chat", {f"requests.{key}": value for key, value in keys.items()})
    return RequestLoad(workload.requests, document, seed=0)


def column(found, name):
    return np.array([getattr(request, name) for request in found.requests])


@pytest.mark.parametrize(
    "text",
    [
        AZURE + "2023-11-16 23:59:59.5000000,1200,7\n2023-11-17 00:00:01.0000000,30,1\n",
        AZURE + "2023-11-17T01:00:01+01:00,30,1\n2023-11-16T23:59:59.5Z,1200,7\n",
        AZURE + '11/16/2023 11:59:59.5 PM,"1,200",7\n11/17/2023 12:00:01 AM,30,1\n',
        "\ufeffLog\r\n\r\nTime;Prompt tokens;Output tokens\r\n1.2.2024 9:00:00,5;1.200;7\r\n1.2.2024 9:00:02;30;1\r\n",
        AZURE + '30 Nov 2023 23:59:59.5,1200,7\n"December 1, 2023 12:00:01 AM",30,1\n',
        "arrived_at,num_prefill_tokens,num_decode_tokens\n4.0,1200.0,7\n5.5,30,1\n",
        "arrival (ms)\tisl\tosl\n0\t1200\t7\n1500\t30\t1\n",
        "timestamp,prompt_tokens,output_tokens\n1700000000000,1200,7\n1700000001500,30,1\n",
        '# Monday\n{"timestamp": 0, "input_length": 1200, "output_length": 7}\n\n'
        '{"timestamp": 1500, "input_length": 30, "output_length": 1}\n',
        '[{"arrival_s": 0, "input_length": 1200, "output_length": 7},\n'
        '{"arrival_s": 1.5, "input_length": 30, "output_length": 1}]',
    ],
)
def test_files_as_people_save_them(write, text):
    rows = read_requests(Path(write("requests.txt", text)))
    assert (rows.prompt_tokens.tolist(), rows.output_tokens.tolist()) == ([1200, 30], [7, 1])
    assert rows.arrival_s.tolist() == pytest.approx([0, 1.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,prompt_tokens\n0,1\n", ":1: no column 'output_tokens'"),
        (AZURE, "holds 0 requests"),
        (AZURE + "45246.76185,5,1\n45246.76191,5,1\n", ":2: TIMESTAMP: looks like a spreadsheet"),
        (AZURE + "0,5,-1\n", ":2: GeneratedTokens: '-1' is out of range"),
        (AZURE + "0,5,1\n1,1e12,1\n", ":3: ContextTokens: passes the limit"),
        (AZURE + "2023-01-01 00:00:00,5,1\nnoon,5,1\n", ":3: TIMESTAMP: 'noon' is not a time"),
        (AZURE + "01/02/2024 10:00,5,1\n02/02/2024 10:00,5,1\n", "day and month cannot be told apart"),
        ('{"input_length": 5, "output_length": 1}\n{"input_length": 5}', ":2: no key 'output_length'"),
        ('{"input_length": 5, "output_length": 1}\n{"input_len', ":2: not a whole JSON object"),
    ],
)
def test_a_bad_file_names_the_line(write, text, message):
    with pytest.raises(InputError, match=message):
        read_requests(Path(write("requests.csv", text)))


def test_a_file_replaces_a_presets_load_and_can_be_sped_up(write):
    found = load(rate_scale=4, file=write("r.csv", AZURE + "0,5,1\n1,0,0\n8,6,2\n"))
    assert column(found, "arrival_ps").tolist() == [0, 2 * 10**12]
    assert found.warnings == ["r.csv: left out 1 requests with no prompt or no output tokens"]


def test_hashes_share_whole_blocks_after_equal_prefixes(write):
    line = '{{"input_length": {}, "output_length": 1, "hash_ids": {}}}\n'
    text = line.format(1100, [1, 2, 3]) + line.format(1200, [1, 2, 3]) + line.format(1100, [4, 2, 3])
    found = load(file=write("r.jsonl", text))
    first, second, third = (set(found.prompt(request).chain()) for request in found.requests)
    assert sorted(context.tokens for context in first & second) == [512, 1024]
    assert not first & third


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_arrivals_have_their_rate_and_burstiness(burstiness):
    gaps_s = np.diff(column(load(count=20_000, rate="120/min", burstiness=burstiness), "arrival_ps")) / 1e12
    assert (gaps_s.mean(), gaps_s.std()) == pytest.approx((0.5, 0.5 * burstiness), rel=0.07)


def test_lengths_have_their_distribution():
    found = load(count=20_000, prompt_tokens={"mean": 500, "cv": 0.8, "max": None}, output_tokens={"min": 3, "max": 5})
    prompts = column(found, "prompt_tokens")
    assert (prompts.mean(), prompts.std()) == pytest.approx((500, 400), rel=0.03)
    assert set(column(found, "answer_tokens")) == {3, 4, 5}
    assert set(column(load(prompt_tokens=77), "prompt_tokens")) == {77}


@pytest.mark.skipif("FABRICSIM_DATA" not in os.environ, reason="needs the public traces")
@pytest.mark.parametrize(
    ("name", "count"),
    [("azure_2023_conv.csv", 5000), ("mooncake_conversation.jsonl", 3000), ("vidur_splitwise_conv.csv", 2000)],
)
def test_public_traces(name, count):
    rows = read_requests(Path(os.environ["FABRICSIM_DATA"], "requests", name))
    assert len(rows.arrival_s) == count
    assert 60 < rows.arrival_s[-1] < 3600
