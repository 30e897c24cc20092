import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from tests.support.configs import odd_k3, odd_linear
from tests.support.golden import LOGIT_TOLERANCE, MODELS, golden_tensors, text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import DEVICE, complete, greedy, loaded_rank, settings_for

PROMPT = [(7 * i * i + 3) % 300 for i in range(75)]


def recording(function, results):
    def record(*arguments, **options):
        results.append((result := function(*arguments, **options)).cpu().clone())
        return result

    return record


def check_against_reference(folder, max_layers=None, **changes):
    engine = loaded_rank(settings_for(folder, max_layers=max_layers, **changes)).engine()
    prompts = [PROMPT, PROMPT[5:6], PROMPT[:20]]
    outputs = complete(engine, [greedy(i, prompt, 4) for i, prompt in enumerate(prompts)])
    reference = Reference(folder, max_layers)
    for prompt, output in zip(prompts, outputs, strict=True):
        reference.check_greedy(prompt, output.token_ids, [logprobs.chosen for logprobs in output.logprobs])


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_golden_logits(model):
    rank, golden, logits = loaded_rank(settings_for(model)), golden_tensors(model), []
    rank.model.lm_head.logits = recording(rank.model.lm_head.logits, logits)
    for name, case in text_cases(model).items():
        logits.clear()
        (output,) = complete(rank.engine(), [greedy(0, case["prompt"])])
        assert output.token_ids == case["greedy"], name
        assert (torch.cat(logits) - golden[f"{name}.logits"]).abs().max() < LOGIT_TOLERANCE, name


@pytest.mark.parametrize("model", MODELS)
def test_golden_block_outputs(model):
    rank, golden, seen = loaded_rank(settings_for(model)), golden_tensors(model), {}
    for index, layer in enumerate(rank.model.layers):
        layer.attention = recording(layer.attention, seen.setdefault(f"layer{index}.attention_out", []))
        owner, name = (layer.ffn, "_replicated") if hasattr(layer.ffn, "experts") else (layer, "ffn")
        setattr(owner, name, recording(getattr(owner, name), seen.setdefault(f"layer{index}.ffn_out", [])))
    complete(rank.engine(), [greedy(0, text_cases(model)["len17"]["prompt"], 1)])
    for name, (output,) in seen.items():
        assert (output - golden[f"len17.{name}"]).abs().max() < 1e-3, name


@pytest.mark.parametrize("model", MODELS)
def test_the_naive_reference_is_golden_too(model):
    case = text_cases(model)["len65"]
    logits = Reference(MODELS[model]).logits(case["prompt"] + case["greedy"][:-1])[-16:]
    assert (logits - golden_tensors(model)["len65.logits"]).abs().max() < 2e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        odd_k3(),
        odd_k3(first_k_dense_replace=0, num_shared_experts=0, latent_moe_use_norm=False, moe_renormalize=False),
        odd_k3(quantization_config=None, q_lora_rank=None, mla_use_output_gate=False, attn_res_block_size=1),
        odd_linear(),
        odd_linear(num_shared_experts=0, first_k_dense_replace=2, q_lora_rank=11),
    ],
)
def test_odd_shapes(tmp_path, config):
    write_random_checkpoint(config, tmp_path)
    check_against_reference(tmp_path, max_num_tokens=50, tokens_per_block=7, moe_max_num_tokens=19)


@pytest.mark.triton
@pytest.mark.parametrize("config", [odd_k3(), odd_linear()])
@pytest.mark.slow
def test_odd_shapes_through_triton(tmp_path, config):
    write_random_checkpoint(config, tmp_path)
    check_against_reference(tmp_path, max_num_tokens=50, tokens_per_block=7, backend="triton")


@pytest.mark.slow
@pytest.mark.parametrize("layers", [1, 3, 5])
def test_max_layers(layers):
    """The first three have no MLA layer, and so no page pool."""
    check_against_reference(MODELS["mini-k3"], layers)


def test_the_inner_mla_norms_have_their_own_eps(tmp_path):
    """Inputs this small are dominated by eps, so 1e-5 in place of 1e-6 would change the answer."""
    write_random_checkpoint(odd_k3(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    small = ("q_a_proj.weight", "kv_a_proj_with_mqa.weight")
    tensors = {name: tensor * 1e-3 if name.endswith(small) else tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    check_against_reference(tmp_path)


@pytest.mark.slow
def test_the_bank_equals_a_concatenated_list_and_is_allocated_once(tmp_path):
    write_random_checkpoint(odd_k3("kkkm" * 6 + "m", attn_res_block_size=12), tmp_path)
    rank, reference = loaded_rank(settings_for(tmp_path)), Reference(tmp_path)
    model, mixed = rank.model, []
    assert [index for index, layer in enumerate(model.layers) if layer.starts_block] == [0, 12, 24]
    kernel, address = model.ctx.kernels.residual_mix, model.stream_buffer.data_ptr()

    def spy(running, update, mix, norm, eps):
        mixed.append(mix and (len(mix.block_residuals), mix.block_residuals.data_ptr()))
        return kernel(running, update, mix, norm, eps)

    object.__setattr__(model.ctx.kernels, "residual_mix", spy)
    for prompt in (PROMPT[:9], PROMPT[20:50], PROMPT[3:4]):
        mixed.clear()
        complete(rank.engine(), [greedy(0, prompt, 1)])
        reference.logits(prompt)
        torch.testing.assert_close(
            model.stream_buffer[: 3 * len(prompt)].view(3, -1, 72).cpu().double(), reference.bank, rtol=0, atol=1e-3
        )
        assert mixed == [None] + [(1, address)] * 24 + [(2, address)] * 24 + [(3, address)] * 2
    assert model.stream_buffer.shape == (3 * 2048, 72)


def test_a_step_without_cache_metadata_touches_no_state():
    rank = loaded_rank(settings_for())
    arrays = [array for layer in rank.kv_tensors.arrays.values() for array in layer]
    for array in arrays:
        array.fill_(7.0)
    hidden, _ = rank.model(ForwardBatch(token_ids=torch.arange(5, device=DEVICE)))
    assert hidden.shape == (5, 64)
    assert hidden.isfinite().all()
    assert all((array == 7.0).all() for array in arrays)


def test_the_router_is_fp32_in_a_bf16_model():
    router = loaded_rank(settings_for(dtype="bfloat16")).model.layers[1].ffn.router
    x = torch.randn(2000, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)

    weight = router.matrix.fp32(torch.eye(64, dtype=x.dtype, device=DEVICE)).T.to(x.dtype)

    def choices(scores):
        return (scores.double().sigmoid() + router.bias).topk(4).indices.sort().values

    exact = choices(x.double() @ weight.double().T)
    assert not torch.equal(choices(x @ weight.T), exact)  # these inputs do have close choices
    assert torch.equal(router(x)[0].long().sort().values, exact)


def test_bf16_stays_near_fp32_where_the_model_is_not_chaotic(tmp_path):
    """With every expert chosen, no rounding can flip a route."""
    write_random_checkpoint(odd_k3(num_experts_per_token=6), tmp_path)
    engine = loaded_rank(settings_for(tmp_path, dtype="bfloat16", max_num_tokens=50)).engine()
    request = Request(id=0, prompt=PROMPT, max_tokens=8, sampling=SamplingParams(logprobs=0), score_prompt=True)
    (output,) = complete(engine, [request])
    token_ids = PROMPT + output.token_ids
    exact = Reference(tmp_path).logits(token_ids[:-1]).log_softmax(1)[range(len(token_ids) - 1), token_ids[1:]]
    ours = torch.tensor([logprobs.chosen for logprobs in output.prompt_logprobs + output.logprobs])
    assert (ours - exact).abs().mean() < 0.05
