"""These sizes bound sparse attention's workspaces. They need no torch, so preflight and the cost model read them."""

MAX_INDEX_SCORES = 2**26  # FP32 scores of a token for a position that exist at a time
MAX_SPARSE_QUERIES = 2**15  # a prefill's tokens times their heads, that are in the latent space at a time
MIN_SHARED_INDEX_SCORES = 2**22  # of a prefill, from which a replica's ranks each choose for a share of its tokens
