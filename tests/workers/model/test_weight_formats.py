import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.loader import loader
from kimi_launch.workers.model.loader.random_weights import fill_randomly, write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights import tensors
from kimi_launch.workers.spec.weights.checkpoint import verify_checkpoint
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from kimi_launch.workers.startup.self_check.check import examine_kernels
from tests.support.configs import odd_k3
from tests.support.formats import FORMATS, LAYERS, in_format, recode_to_nvfp4
from tests.support.golden import MODELS, text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import CAPABILITY, DEVICE, assert_golden, complete, greedy, loaded_rank, settings_for
from tests.support.workers.ranks import running_ranks
from tests.workers.model.test_fp8_weights import CPU, PROMPTS, HostTrace, chosen, loaded, requests

# Of 3 ranks, the last has KDA's rows and columns from 96 to 144, and MLA's columns from 160 to 240.
CONFIG = odd_k3("km", hidden_size=136, moe_intermediate_size=96)
EXPERT = f"{LAYERS}1.block_sparse_moe.experts.4."


def write(tmp_path, name):
    """The name "mixed" has plain, block-FP8 and MXFP8 sources within one joined projection."""
    config = in_format(CONFIG, "block FP8" if name == "mixed" else name)
    if name == "mixed":
        declared = config["quantization_config"]
        declared["exclude_modules"].append("*.self_attn.g_proj")
        for module in ("0.self_attn.k_proj", "1.block_sparse_moe.routed_expert_down_proj", "0.mlp.down_proj"):
            declared["quantized_layers"][LAYERS + module] = {"quant_algo": "MXFP8"}
    write_random_checkpoint(config, tmp_path)
    return tmp_path


def assert_judged_right(outputs, reference):
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        reference.check_greedy(prompt, output.token_ids, chosen(output), tolerance=1e-4)


@pytest.mark.parametrize("compressed_tensors", [False, True])
def test_mini_k3_recoded_gives_its_golden_answers(tmp_path, compressed_tensors):
    folder = recode_to_nvfp4(MODELS["mini-k3"], tmp_path / "model", compressed_tensors=compressed_tensors)
    settings = settings_for(folder)
    assert settings.model.moe.expert_format.name == "nvfp4"
    verify_checkpoint(folder, settings.model)
    cases = sorted(text_cases("mini-k3").values(), key=lambda case: len(case["prompt"]))
    cases = cases[:1] if compressed_tensors else cases
    outputs = complete(loaded_rank(settings).engine(), [greedy(i, case["prompt"]) for i, case in enumerate(cases)])
    for output, case in zip(outputs, cases, strict=True):
        assert_golden(output, case)


@pytest.mark.parametrize(
    ("name", "fp8_weights"), [*((name, False) for name in (*FORMATS, "mixed")), ("block FP8", True), ("MXFP8", True)]
)
def test_arbitrary_scales_match_the_judge(tmp_path, name, fp8_weights):
    settings = settings_for(write(tmp_path, name), fp8_weights=fp8_weights)
    verify_checkpoint(tmp_path, settings.model)
    outputs = complete(loaded_rank(settings).engine(), requests())
    assert_judged_right(outputs, Reference(tmp_path, fp8_weights=fp8_weights))


@pytest.mark.slow
def test_ranks_whose_shares_start_inside_tiles_match_the_judge(tmp_path):
    """It has both FP8 formats, held and widened, and the experts' width split."""
    settings = settings_for(write(tmp_path, "mixed"), parallel_config=ParallelConfig(3, 1))
    with running_ranks(settings) as ranks:
        assert_judged_right(ranks.complete(requests()), Reference(tmp_path))


def served_values(weights, name):
    if (blocks := weights.input_blocks(name)) is None:
        return weights[name].double()
    block = (blocks.offset + torch.arange(weights[name].shape[1])) // blocks.size
    return weights[name].double() * weights.block_scales(name).double()[:, block]


@pytest.mark.parametrize("name", ["block FP8", "MXFP8"])
@pytest.mark.parametrize("rank", [1, 2])
def test_in_bf16_a_rank_holds_exactly_the_checkpoints_values(tmp_path, monkeypatch, name, rank):
    """The exception is `kv_b_proj` in block FP8. The stream's blocks cut rows and tiles."""
    monkeypatch.setattr(tensors, "SLAB_VALUES", 2000)
    monkeypatch.setattr(loader, "load_block_bytes", lambda _: 4096)
    settings = settings_for(write(tmp_path, name), parallel_config=ParallelConfig(3, 3), dtype="bfloat16")
    weights, reference, rounded = loaded(settings, rank), Reference(tmp_path), []
    for held, weight in weights.specs.items():
        if any(source.format for source in weight.sources):
            for source, served in zip(
                weight.sources, served_values(weights, held).split(weights.sections(held)), strict=True
            ):
                module = source.name.removeprefix("language_model.").removesuffix(".weight")
                exact = reference.weight(module)[source.share(rank, 3)]
                assert served.count_nonzero() == exact.count_nonzero()
                if not torch.equal(served[: len(exact)], exact):
                    assert torch.equal(served, exact.float().bfloat16().double())
                    rounded.append(source)
    assert rounded == [source for weight in weights.specs.values() for source in weight.rounded_sources]
    assert [each.name for each in rounded] == [f"{LAYERS}1.self_attn.kv_b_proj.weight"] * (name == "block FP8")


@pytest.mark.parametrize("fp8_weights", [False, True])
@pytest.mark.parametrize("name", ["mixed", "MXFP8", "compressed-tensors"])
def test_predicted_bytes_are_the_allocated_ones_and_random_weights_are_the_written_ones(tmp_path, name, fp8_weights):
    layout, steps = ParallelConfig(6, 3), []
    settings = settings_for(write(tmp_path, name), parallel_config=layout, fp8_weights=fp8_weights)
    weights, dummy = loaded(settings, 5, steps.append), Weights.allocate(settings, 5, CPU)
    assert sum(steps) == weights.nbytes == rank_weights_bytes(settings.model, layout, "float32", fp8_weights)
    fill_randomly(dummy, lambda _: None)
    for held, tensor in weights.tensors.items():
        assert torch.equal(tensor.float(), dummy.tensors[held].float()), held


@pytest.mark.parametrize("generated", [False, True], ids=["read", "generated"])
def test_a_load_borrows_no_more_than_predicted(tmp_path, monkeypatch, generated):
    monkeypatch.setattr(tensors, "SLAB_VALUES", 2000)
    settings = settings_for(write(tmp_path, "mixed"), parallel_config=ParallelConfig(2, 2), dtype="bfloat16")
    inventory = [w for w in Weights.allocate(settings, 1, CPU).specs.values() if any(s.format for s in w.sources)]
    weights = Weights.allocate(settings, 1, CPU, inventory)
    with HostTrace() as trace:
        if generated:
            fill_randomly(weights, lambda _: None)
        else:
            loader.load_checkpoint(weights, tmp_path, 2, lambda _: None)
    predicted = max(weight.transit_bytes(settings.parallel_config, False, generated=generated) for weight in inventory)
    assert predicted / 3 < trace.peak <= predicted


def change(folder, name, value):
    stored = load_file(folder / "model.safetensors") | {name: value}
    save_file({key: each.clone() for key, each in stored.items() if each is not None}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("name", "tensor", "value", "fault"),
    [
        ("block FP8", f"{LAYERS}0.self_attn.b_proj.weight_scale", None, "is missing"),
        ("block FP8", f"{LAYERS}0.self_attn.q_proj.weight_scale", torch.ones(4), r"has shape \[4\]"),
        ("block FP8", f"{LAYERS}0.self_attn.q_proj.weight", torch.ones(144, 136), "is F32, not F8_E4M3"),
        ("MXFP8", f"{LAYERS}1.self_attn.o_proj.weight_scale", torch.ones(1), "has no place"),
        ("MXFP8", f"{EXPERT}w3.weight_scale_2", None, "is missing"),
        ("MXFP8", f"{EXPERT}w3.weight_scale_2", torch.ones(2), r"has shape \[2\]"),
        ("compressed-tensors", f"{EXPERT}w2.weight_scale", None, "is missing"),
    ],
)
def test_a_missing_or_wrong_scale_is_named_from_the_headers(tmp_path, name, tensor, value, fault):
    change(write(tmp_path, name), tensor, value)
    with pytest.raises(LaunchError, match=f"tensor {tensor} .*{fault}"):
        verify_checkpoint(tmp_path, read_config(tmp_path))


def test_a_global_scale_that_would_divide_by_zero_stops_the_load(tmp_path):
    change(write(tmp_path, "compressed-tensors"), f"{EXPERT}w1.weight_global_scale", torch.zeros(1))
    with pytest.raises(LaunchError, match=f"{EXPERT}w1.weight_global_scale in model.safetensors is 0"):
        loaded(settings_for(tmp_path), 0)


@pytest.mark.slow
@pytest.mark.triton
def test_the_self_check_compares_the_triton_kernels_of_these_formats(tmp_path):
    """The rank's share starts inside a tile."""
    layout, ours = ParallelConfig(3, 1), ("experts", "fp8_linear")
    policy = KernelPolicy("triton", capability=CAPABILITY, torch_operators=tuple({*OPERATORS} - {*ours}))
    sizes = {"max_batch_size": 1, "max_num_tokens": 4, "max_seq_len": 16}
    settings = settings_for(write(tmp_path, "block FP8"), parallel_config=layout, kernels=policy, **sizes)
    ctx = ModelContext(settings, ParallelState(layout, 2, DEVICE), load_kernels(policy.backends(), DEVICE))
    assert {finding.operator: finding.fault for finding in examine_kernels(ctx)} == dict.fromkeys(ours)
