"""FlashInfer has collectives over NVLink, which take the place of ours wherever they are right and faster."""
