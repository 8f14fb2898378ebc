import json
from functools import cache

import pytest
import yaml
from jsonschema import Draft7Validator

from fabricsim.spec import presets
from fabricsim.spec.schema import FILES, json_schema


@cache
def validator(kind=None):
    return Draft7Validator(json_schema(kind))


def test_the_command_prints_a_valid_schema(cli):
    status, out, _ = cli("schema")
    Draft7Validator.check_schema(json.loads(out))
    assert status == 0
    assert "sue-256" in json.loads(out)["definitions"]["Topology"]["properties"]["extends"]["examples"]
    assert "did you mean 'topology'" in cli("schema", "topolgy")[2]


@pytest.mark.parametrize("kind", FILES)
def test_every_preset_fits(kind):
    assert presets.preset_names(kind)
    for name in presets.preset_names(kind):
        validator(kind).validate(yaml.safe_load(presets.preset_path(kind, name).read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "text",
    [
        "{extends: sue-256, fabric: {switch: {latency: 0.25 µs}, link: {frame_loss: 1e-9, ber: null, latency: 0}}}",
        "{fabric: {link_retry: 'on', transport: none, flow_control: {kind: pfc}, framing: sue, link: {fec: RS(544)}}}",
        "{fabric: {framing: {extends: sue, max_payload: 256B}, link_retry: {timer: 1us}}, scale_out: roce-400}",
        "{format: 1, sources: {fabric.link.rate: 'published: a data sheet'}, fabric: {layout: {planes: 4}}}",
        "{kind: serving, precision: fp8, engine: vllm, requests: {prompt_tokens: 1024, rate: 20/s}, strategy: refine}",
        "{extends: deepseek-v3-chat, strategy: {kind: best-of-n, n: 8, inner: {kind: speculative}}}",
    ],
)
def test_shorthands_and_partial_files_fit(text):
    validator().validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "{fabric: {swich: {}}}",
        "{fabric: {switch: {latency: 250}}}",
        "{fabric: {switch: {latency: -1 ns}}}",
        "{fabric: {routing: random}}",
        "{fabric: {transport: tcp}}",
        "{fabric: {link: {frame_loss: 2}}}",
        "{fabric: {flow_control: {kind: credit, headroom: 1 MB}}}",
        "{gpus: 0}",
        "{format: 2}",
        "{kind: traffic, trace: a.json}",
        "{kind: serving, strategy: {kind: refine, inner: {kind: best-of-n, m: 2}}}",
    ],
)
def test_mistakes_do_not(text):
    assert not validator().is_valid(yaml.safe_load(text))
