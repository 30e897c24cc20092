"""Each node keeps its compiled kernels in a private folder between launches."""
