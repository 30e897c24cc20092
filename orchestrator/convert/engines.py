"""This module tells whose options some names are, and hands options to that engine's translation."""

from collections.abc import Iterable

from kimi_launch.orchestrator.convert import sglang, vllm
from kimi_launch.orchestrator.convert.options import Options
from kimi_launch.orchestrator.convert.server import Server
from kimi_launch.orchestrator.recipe import RecipeError
from kimi_launch.orchestrator.recipe.foreign_flags import ENGINE_NAMES, FLAGS, Engine

_ALSO_KNOWN = {"vllm": {"gpu_memory_utilization"}, "sglang": {"mem_fraction_static"}}
_COUNTED_DIFFERENTLY = {"data_parallel_size", "dp", "ep"}


def engine_of(flags: Iterable[str]) -> Engine:
    """Goes by the names that only one engine has. Where there are none, it answers only if both would agree."""
    names = {flag.lstrip("-").replace("-", "_").partition("=")[0].partition(".")[0] for flag in flags}
    of_vllm, of_sglang = (
        names & ({name.partition(".")[0] for flag in FLAGS for name in flag.names(engine)} | _ALSO_KNOWN[engine])
        for engine in ENGINE_NAMES
    )
    if not of_vllm and not of_sglang:
        raise RecipeError("none of these is an option of vLLM's or SGLang's that a recipe has a key for")
    if of_vllm < of_sglang:
        return "sglang"
    if of_vllm > of_sglang or (of_vllm == of_sglang and not names & _COUNTED_DIFFERENTLY):
        return "vllm"
    raise RecipeError("these could be vLLM's options or SGLang's, which count ranks differently; pass --engine")


def translate(options: Options) -> Server:
    server = vllm.translate(options) if options.engine == "vllm" else sglang.translate(options)
    if "cuda_graph_config" in server.keys:  # Every step is eager.
        server.keys.pop("cuda_graph_config.enable_padding", None)
    options.leave_out_the_rest()
    return server
