"""The golden miniatures and their expected answers; tests/fixtures/README.md gives the method."""

import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
MODELS = {"mini-k3": ROOT / "recipes" / "models" / "mini-k3", "mini-linear": FIXTURES / "mini-linear"}
MINI_K31 = FIXTURES / "mini-k31"
K3_SHAPES = ROOT / "recipes" / "models" / "kimi-k3-shapes"
LOGIT_TOLERANCE = 5e-3
LAYOUTS = {
    "one rank": ["tensor_parallel_size=1"],
    "TEP2": ["tensor_parallel_size=2"],
    "TEP4": ["tensor_parallel_size=4"],
    "DEP4": ["tensor_parallel_size=4", "enable_attention_dp=true"],
    "PP3": ["tensor_parallel_size=1", "pipeline_parallel_size=3"],
    "TEP2xPP2": ["tensor_parallel_size=2", "pipeline_parallel_size=2"],
    "DP2xTP2": ["tensor_parallel_size=4", "enable_attention_dp=true", "attention_dp_size=2"],
    "TEP16": ["tensor_parallel_size=16"],
    "DEP16": ["tensor_parallel_size=16", "enable_attention_dp=true"],
}


def text_cases(model):
    """Each case by name: `prompt`, and the next 16 `greedy` tokens with their `logprobs`."""
    cases = json.loads((FIXTURES / "golden" / model / "cases.json").read_text())
    return {case["name"]: case for case in cases if case["name"] != "two_images"}


def golden_tensors(model):
    from safetensors.torch import load_file

    return load_file(FIXTURES / "golden" / model / "tensors.safetensors")
