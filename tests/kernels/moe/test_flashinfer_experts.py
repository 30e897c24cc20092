"""FlashInfer's experts. `package` runs its Python code alone; the last test needs it installed, on a GPU."""

from collections import Counter
from dataclasses import replace
from importlib import import_module
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, torch_impl, trtllm_gen_impl, w4a16_impl
from kimi_launch.kernels.moe.fused_moe.layouts import arrange
from kimi_launch.kernels.registry.expert_kernels import EXPERT_KERNELS, TRTLLM_GEN, W4A16, ExpertsShape
from kimi_launch.kernels.registry.flashinfer_install import missing_for
from kimi_launch.kernels.registry.support import expert_workspace_rows
from kimi_launch.kernels.suite import load_kernel
from kimi_launch.workers.startup.rivals import in_own_layout
from kimi_launch.workers.startup.self_check.tolerances import relative_error
from tests.kernels.tensors import DEVICE
from tests.support.gpu.flashinfer import pretended_flashinfer
from tests.support.gpu.flashinfer_moe import experts_kernels

SITU, SWIGLU, CPU = Activation((4.0, 25.0)), Activation(), torch.device("cpu")
K3 = ExpertsShape(3584, 3072, 56, 896, 16, (4.0, 25.0), "bfloat16", True, False, (10, 0))
SMALL = K3._replace(hidden=512, width=128, held=3, num_experts=9, top_k=4)
ROUNDING = 0.03


def call(tokens, activation, shape=SMALL, device=CPU):
    """Returns the arguments of the second rank, with strided rows, an id of no rank, and values that reach the caps."""
    torch.manual_seed(tokens)

    def matrices(outputs, inputs, exponent):
        values = torch.randint(256, (shape.held, outputs, inputs // 2), dtype=torch.uint8, device=device)
        scales = torch.randint(exponent - 1, exponent + 2, (shape.held, outputs, inputs // 32), device=device)
        return ExpertMatrices(values, scales.byte(), "mxfp4")

    x = torch.randn(tokens, 2 * shape.hidden, device=device).bfloat16()[:, : shape.hidden]
    scores, ids = torch.rand(tokens, shape.num_experts, device=device).topk(shape.top_k + 1)
    ids[-1:, 0] = -1
    weights = matrices(2 * shape.width, shape.hidden, 123), matrices(shape.hidden, shape.width, 118)
    arguments = x, ids.int()[:, :-1], scores[:, :-1], *weights, activation
    return arguments, {"first": shape.held, "num_experts": shape.num_experts}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    with pretended_flashinfer(tmp_path_factory.mktemp("flashinfer"), experts_kernels) as record:
        yield record


@pytest.fixture
def launches(package, monkeypatch):
    monkeypatch.setattr(trtllm_gen_impl, "_tuned_tokens", Counter())
    package.launches.clear()
    return package.launches


def trtllm_gen(arguments, options):
    return trtllm_gen_impl.experts(*in_own_layout("experts", "trtllm-gen", arguments), **options)


@pytest.mark.usefixtures("launches")
@pytest.mark.parametrize(("activation", "fp8_activations"), [(SITU, True), (SWIGLU, True), (SWIGLU, False)])
def test_trtllm_gen_equals_torch_on_the_plain_layout(activation, fp8_activations):
    arguments, options = call(7, activation)
    options["fp8_activations"] = fp8_activations
    expected = torch_impl.experts(*arguments, **options)
    assert relative_error(trtllm_gen(arguments, options), expected) < ROUNDING
    assert relative_error(trtllm_gen_impl.experts(*arguments, **options), expected) > 0.5, "the layout must matter"


def test_a_large_call_goes_in_pieces_and_only_a_larger_piece_is_autotuned(launches, monkeypatch):
    monkeypatch.setattr(trtllm_gen_impl, "TRTLLM_GEN", replace(TRTLLM_GEN, most_tokens=4))
    for tokens, tunings, pieces in [(0, 0, 0), (2, 1, 1), (1, 0, 1), (9, 1, 3), (4, 0, 1)]:
        launches.clear()
        arguments, options = call(tokens, SWIGLU)
        wide = torch.full((tokens, 520), 7.0, dtype=torch.bfloat16)
        trtllm_gen(arguments, options | {"out": wide[:, :512]})
        assert Counter(launches) == Counter({"autotune": tunings, "trtllm-gen": tunings + pieces})
        assert not tokens or relative_error(wide[:, :512], torch_impl.experts(*arguments, **options)) < ROUNDING
        assert (wide[:, 512:] == 7).all()


def test_the_layout_is_made_in_place_with_room_for_one_matrix():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if isinstance(result := function(*args, **kwargs or {}), torch.Tensor):
                made[result.untyped_storage().data_ptr()] = result.untyped_storage()
            return result

    (*_, gate_up, down, _), _ = call(1, SITU)
    tensors, made = (gate_up.values, gate_up.scales, down.values, down.scales), {}
    before = [(each.data_ptr(), each.clone()) for each in tensors]
    with Watch():
        arrange("trtllm-gen", gate_up, down)
    assert max(made[address].nbytes() for address in made.keys() - dict(before)) == gate_up.values[0].nbytes
    assert gate_up.values[0].nbytes <= TRTLLM_GEN.workspace_bytes(SMALL._replace(top_k=1), 1)
    for tensor, (address, old) in zip(tensors, before, strict=True):
        assert tensor.data_ptr() == address
        assert not torch.equal(tensor, old)


@pytest.mark.usefixtures("package")
def test_the_table_offers_trtllm_gen_for_just_what_flashinfer_says_it_has(monkeypatch):
    api, runner = (import_module(f"flashinfer.fused_moe.{name}") for name in ("api", "runners"))
    runner = runner.TrtllmFp4RoutedRunner
    monkeypatch.setattr(runner.__mro__[1], "_check_support", lambda _: None)
    for fp8, caps, capability in product((False, True), (None, (4.0, 25.0)), TRTLLM_GEN.capabilities):
        monkeypatch.setattr(import_module("flashinfer.utils"), "get_compute_capability", lambda _, at=capability: at)
        pair = api.QuantFormat.MXFP4, api.QuantFormat.MXFP8 if fp8 else api.QuantFormat.BF16
        activation, asked = api.SiTU(*caps) if caps else api.SwiGLU(), object.__new__(runner)
        quant = SimpleNamespace(pair=pair, per_token_scale=False, nvfp4_4over6=None)
        asked.config, asked.device = SimpleNamespace(activation=activation, quant=quant), CPU
        try:
            asked._check_support()
            has_it = type(activation) in runner.supported_activation_classes_by_quant[pair]
        except NotImplementedError:
            has_it = False
        misfit = TRTLLM_GEN.misfit(K3._replace(fp8_activations=fp8, soft_caps=caps, capability=capability))
        assert has_it == (misfit is None), (fp8, caps, capability)


@pytest.mark.usefixtures("package")
def test_the_check_of_an_install_finds_what_it_imports_and_w4a16_wants_a_later_release(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: import_module("flashinfer.version").__version__)
    assert missing_for(TRTLLM_GEN, (10, 0)) is None
    assert "must be at least 0.7.8" in missing_for(W4A16, (9, 0))


@pytest.mark.parametrize(
    ("kernel", "changes", "reason"),
    [
        (TRTLLM_GEN, {"width": 192}, "multiples of 512 by 128, not 3584 by 192"),
        (TRTLLM_GEN, {"top_k": 33}, "up to 32 of 2,048"),
        (TRTLLM_GEN, {"mxfp4": False}, "takes MXFP4"),
        (W4A16, {"dtype": "float32"}, "in a bfloat16 model"),
        (W4A16, {"held": 112}, "only 56 whole experts"),
        (W4A16, {"soft_caps": (4.0, 20.0)}, "only 56 whole experts"),
        (W4A16, {"fp8_activations": True}, "bfloat16 activations"),
    ],
)
def test_other_shapes_are_misfits(kernel, changes, reason):
    fitting = K3._replace(fp8_activations=kernel is TRTLLM_GEN)
    assert kernel.misfit(fitting) is None
    assert reason in kernel.misfit(fitting._replace(**changes))


@pytest.mark.parametrize("tokens", [1, 2048, 3072, 8192, 131072])
def test_w4a16_borrows_no_more_than_our_own_kernel(tokens):
    ours = expert_workspace_rows(tokens * K3.top_k, K3.held, K3.num_experts) * (K3.width + K3.hidden) * 2
    assert W4A16.workspace_bytes(K3, tokens) <= ours


def test_w4a16_gets_local_ids_and_contiguous_pieces(monkeypatch):
    """The wheel is too old to have this function, so its signature and checks are restated."""

    def moe(x, w13_packed, w13_scale, w2_packed, w2_scale, topk_ids, topk_weights, *, out=None, backend="auto"):
        assert (backend, topk_ids.dtype, topk_weights.dtype) == ("specialized", torch.int32, torch.float32)
        assert all(each.is_contiguous() for each in (x, topk_ids, topk_weights, out))
        assert 0 < len(x) <= 4
        matrices = ExpertMatrices(w13_packed, w13_scale, "mxfp4"), ExpertMatrices(w2_packed, w2_scale, "mxfp4")
        return torch_impl.experts(x, topk_ids, topk_weights, *matrices, SITU, out=out)

    monkeypatch.setattr(w4a16_impl, "flashinfer_module", lambda _: SimpleNamespace(w4a16_mxfp4_latent_routed_moe=moe))
    monkeypatch.setattr(w4a16_impl, "W4A16", replace(W4A16, most_tokens=4))
    arguments, options = call(9, SITU)
    expected = torch_impl.experts(*arguments, **options)
    assert relative_error(w4a16_impl.experts(*arguments, **options), expected) < ROUNDING


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("kernel", EXPERT_KERNELS.values(), ids=EXPERT_KERNELS)
@pytest.mark.parametrize("tokens", [16, 300])
def test_the_real_kernels_equal_torch_at_k3s_size(kernel, tokens):
    capability = torch.cuda.get_device_capability()
    if reason := "it is for other GPUs" if capability not in kernel.capabilities else missing_for(kernel, capability):
        pytest.skip(reason)
    arguments, options = call(tokens, SITU, K3, DEVICE)
    options["fp8_activations"] = kernel is TRTLLM_GEN
    result = load_kernel("experts", kernel.name, DEVICE)(*in_own_layout("experts", kernel.name, arguments), **options)
    assert relative_error(result, torch_impl.experts(*arguments, **options)) < ROUNDING
