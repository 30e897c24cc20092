"""This package makes a recipe from vLLM's or SGLang's options, or from an srt-slurm file.

`conversion` is the way in. `commands` and `srt_slurm` find the servers in its input, `vllm` and `sglang` translate each
server's `Options`, and `deployment` joins the servers into one recipe. Whatever nobody took is listed in the `Notes`.
"""
