"""These kernels compute DeepSeek-style sparse attention (DSA), in which an indexer picks the rows that MLA reads."""
