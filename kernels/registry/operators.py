"""This table gives the operators' names and packages, to code that cannot import torch.

Each name is a field of `suite.Kernels`. The names are public: `/status`, `doctor` and tuning files use them.
"""

OPERATOR_PACKAGES = {
    "short_conv": "kda.short_conv",
    "kda_prefill": "kda.prefill",
    "kda_decode": "kda.decode",
    "kda_verify": "kda.verify",
    "kda_replay": "kda.replay",
    "mla_store": "mla.store",
    "head_product": "mla.absorb_bmm",
    "mla_prefill": "mla.prefill",
    "mla_decode": "mla.decode",
    "indexer_store": "dsa.store",
    "indexer_prefill": "dsa.prefill",
    "indexer_decode": "dsa.decode",
    "indexer_merge": "dsa.merge",
    "sparse_mla": "dsa.attention",
    "route": "moe.topk",
    "experts": "moe.fused_moe",
    "gated_activation": "dense.gated_activation",
    "row_norm": "dense.rms_norm",
    "residual_mix": "dense.attn_res",
    "fp8_linear": "dense.fp8_linear",
    "sliced_linear": "dense.sliced_linear",
    "draw": "sampling",
    "block_attention": "draft.block_attention",
    "markov_draw": "draft.markov_draw",
}
OPERATORS = tuple(OPERATOR_PACKAGES)
# Only a CPU with Numba has this one, and it has no Triton version. Elsewhere the layers call torch's product.
DENSE_LINEAR = "dense_linear"
ALL_PACKAGES = OPERATOR_PACKAGES | {DENSE_LINEAR: "dense.dense_linear"}
NUMBA_OPERATORS = (
    *(name for name, package in OPERATOR_PACKAGES.items() if package.startswith(("kda.", "mla.", "moe."))),
    *("gated_activation", "row_norm", "residual_mix", "draw", DENSE_LINEAR),
)
SPARSE_OPERATORS = tuple(name for name, package in OPERATOR_PACKAGES.items() if package.startswith("dsa."))
