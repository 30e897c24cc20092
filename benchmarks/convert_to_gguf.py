"""This converts a random model with llama.cpp's own converter, which cannot read a checkpoint with no tokenizer.

    .venv/bin/python benchmarks/convert_to_gguf.py LLAMA_CPP_SOURCE CHECKPOINT OUT.gguf

MXFP4 experts stay in MXFP4, and the other matrices in BF16.
"""

import importlib.util
import json
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from common.harness import parser_for


def set_vocab(model: Any) -> None:
    """Gives each id a made-up ASCII word, so that every streamed token is valid text."""
    texts = [f"w{token}" for token in range(model.hparams["vocab_size"])]
    model.gguf_writer.add_tokenizer_model("llama")
    model.gguf_writer.add_token_list(texts)
    model.gguf_writer.add_token_scores([0.0] * len(texts))


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("source", help="llama.cpp's source folder")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out")
    arguments = parser.parse_args()
    if importlib.util.find_spec("transformers") is None:  # If `AutoConfig` fails, the converter reads config.json.
        sys.modules["transformers"] = SimpleNamespace(AutoConfig=None)
    sys.path.insert(0, arguments.source)
    sys.argv[1:] = [str(arguments.checkpoint), "--outfile", arguments.out, "--outtype", "bf16"]
    if json.loads((arguments.checkpoint / "config.json").read_text())["model_type"] == "kimi_k3":
        importlib.import_module("conversion.kimi_k3").KimiK3Model.set_vocab = set_vocab
    else:
        importlib.import_module("conversion.kimi_linear").KimiLinearModel.set_vocab = set_vocab
        sys.argv.append("--fuse-qkv")  # llama.cpp's K3 cannot use the fused matrix.
    runpy.run_path(f"{arguments.source}/convert_hf_to_gguf.py", run_name="__main__")


if __name__ == "__main__":
    main()
