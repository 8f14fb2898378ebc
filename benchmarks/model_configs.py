"""Our count of parameters against that of transformers, for its default config of every causal language model.

python -P benchmarks/model_configs.py

It needs transformers and torch, and downloads nothing. Without -P, transformers would import this folder's kernels.py.
Exits with status 1 if a count is off, or none could be compared.
"""

import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fabricsim import InputError
from fabricsim.compute.model import load_model

TOLERANCE = 0.01
OTHER_PARTS = re.compile("vision|visual|audio|multi_modal|embed_tokens_extend|mtp")


def compare(family: str, path: Path) -> str:
    try:
        config = transformers.AutoConfig.for_model(family)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
    except Exception:
        # Some defaults are incomplete, each in its own way.
        return "not built by transformers"
    theirs = sum(each.numel() for name, each in model.named_parameters() if not OTHER_PARTS.search(name))
    path.write_text(config.to_json_string(use_diff=False))
    try:
        error = load_model(path).parameters / theirs - 1
    except InputError as refusal:
        print(f"{family}: {str(refusal).removeprefix(f'{path}: ')[:100]}")
        return "refused"
    if abs(error) > TOLERANCE:
        print(f"{family}: OFF by {error:+.1%}")
    return "off" if abs(error) > TOLERANCE else f"within {TOLERANCE:.0%}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Counter(compare(each, Path(folder, "config.json")) for each in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    print(f"transformers {transformers.__version__}: {dict(outcomes)}")
    sys.exit(bool(outcomes["off"]) or not outcomes[f"within {TOLERANCE:.0%}"])
