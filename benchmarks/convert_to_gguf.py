"""Convert the 181M model with llama.cpp's own converter, which cannot read its made-up vocabulary unaided.

.venv/bin/python benchmarks/convert_to_gguf.py LLAMA_CPP_SOURCE CHECKPOINT OUT.gguf
"""

import importlib.util
import runpy
import sys
from types import SimpleNamespace
from typing import Any

from common.model_181m import token_texts


def set_vocab(model: Any) -> None:
    texts = token_texts()
    model.gguf_writer.add_tokenizer_model("llama")
    model.gguf_writer.add_token_list(texts)
    model.gguf_writer.add_token_scores([0.0] * len(texts))


def main(source: str, checkpoint: str, out: str) -> None:
    if importlib.util.find_spec("transformers") is None:  # if `AutoConfig` fails, the converter reads config.json
        sys.modules["transformers"] = SimpleNamespace(AutoConfig=None)
    sys.path.insert(0, source)
    importlib.import_module("conversion.kimi_linear").KimiLinearModel.set_vocab = set_vocab
    sys.argv[1:] = [checkpoint, "--outfile", out, "--outtype", "bf16", "--fuse-qkv"]
    runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main(*sys.argv[1:])
