"""A Hugging Face config is read as its family means it, or refused."""

import math

import pytest

import fabricsim as fs
from fabricsim.compute.model import load_model

SHAPE = {"hidden_size": 64, "num_hidden_layers": 12, "num_attention_heads": 4, "intermediate_size": 256}
SHAPE |= {"vocab_size": 1000}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model_type": "gpt_neox", "hidden_act": "gelu"}, "hidden_act: an MLP without a gate"),
        ({"model_type": "nemotron", "hidden_act": "relu2"}, "hidden_act: an MLP without a gate"),
        ({"moe_num_experts": 64}, "moe_num_experts: this family's keys for experts are not known"),
        ({"layer_types": ["conv", "full_attention"] * 6}, "layer_types: this kind of layer is not modelled"),
    ],
)
def test_what_would_be_costed_as_something_else(keys, message, write):
    with pytest.raises(fs.InputError, match=message):
        load_model(write("config.json", SHAPE | keys))


@pytest.mark.parametrize(
    ("keys", "window_layers", "tied"),
    [
        ({"model_type": "gemma2", "hidden_act": "gelu_pytorch_tanh", "sliding_window": 64}, 6, True),
        ({"model_type": "gemma3_text", "sliding_window": 64}, 10, True),
        ({"model_type": "llama4_text", "attention_chunk_size": 64}, 9, False),
        ({"model_type": "mistral", "sliding_window": 64, "unread": math.inf}, 12, False),
    ],
)
def test_what_a_family_leaves_unsaid(keys, window_layers, tied, write):
    model = load_model(write("config.json", SHAPE | keys))
    assert (model.window_layers, model.tied_embeddings) == (window_layers, tied)
