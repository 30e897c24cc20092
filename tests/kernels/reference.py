"""Each operator as the model defines it: in FP64, for one sequence and a token at a time."""

import torch
import torch.nn.functional as F

FP4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)


def rms_norm(x, weight, eps):
    return weight.double() * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def short_conv(x, weight, window):
    """The outputs, and the window after each token."""
    outputs, windows = [], []
    for token in x:
        taps = torch.cat([window, token[None]])
        outputs.append(F.silu((taps.double() * weight.T).sum(0)))
        window = taps[1:]
        windows.append(window)
    return torch.stack(outputs), windows


def kda(inputs, weights, state):
    """The outputs for convolved inputs, and the state after each token."""
    heads, dim, _ = state.shape
    rate = weights.a_log.double().exp()[:, None]
    outputs, states = [], []
    for qkv, decay, beta, gate in zip(*(tensor.double() for tensor in inputs), strict=True):
        q, k, v = qkv.view(3, heads, dim)
        q = q / (q.square().sum(-1, keepdim=True) + 1e-6).sqrt() * dim**-0.5
        k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        z = (decay + weights.dt_bias).view(heads, dim)
        bound = weights.gate_lower_bound
        log_decay = -rate * F.softplus(z) if bound is None else bound * torch.sigmoid(rate * z)
        state = log_decay.exp()[:, :, None] * state
        error = v - torch.einsum("hkv,hk->hv", state, k)
        state = state + torch.einsum("h,hk,hv->hkv", beta.sigmoid(), k, error)
        out = rms_norm(torch.einsum("hkv,hk->hv", state, q), weights.norm, weights.eps)
        outputs.append(out.flatten() * gate.sigmoid())
        states.append(state)
    return torch.stack(outputs), states


def mla_prefill(query, kv_up, rows, scale):
    """The queries belong to the last of the rows."""
    heads, latent = len(kv_up), kv_up.shape[2]
    nope = query.shape[2] - (rows.shape[1] - latent)
    expanded = torch.einsum("hol,rl->rho", kv_up.double(), rows[:, :latent].double())
    keys = torch.cat([expanded[..., :nope], rows[:, None, latent:].expand(-1, heads, -1)], dim=-1)
    outputs = []
    for seen, token in enumerate(query.double(), start=len(rows) - len(query) + 1):
        weights = (torch.einsum("hd,rhd->hr", token, keys[:seen]) * scale).softmax(-1)
        outputs.append(torch.einsum("hr,rhv->hv", weights, expanded[:seen, :, nope:]))
    return torch.stack(outputs)


def mla_decode(query, rows, latent, scale):
    scores = query.double() @ rows.double().T * scale
    return scores.softmax(-1) @ rows[:, :latent].double(), scores.logsumexp(-1)


def expert_matrix(matrices, expert):
    values = matrices.values[expert]
    if matrices.format == "plain":
        return values.double()
    codes = torch.stack([values % 16, values // 16], dim=-1).flatten(1).long()
    scales = matrices.scales[expert].double()
    if matrices.format == "mxfp4":
        return scales.new_tensor(FP4_VALUES)[codes] * (2 ** (scales - 127)).repeat_interleave(32, dim=1)
    whole = matrices.global_scales[expert].double()
    by_row = whole.repeat_interleave(len(values) // len(whole))[:, None]
    return scales.new_tensor(FP4_VALUES)[codes] * scales.repeat_interleave(16, dim=1) * by_row


def activate(gate, up, soft_caps):
    if soft_caps is None:
        return F.silu(gate) * up
    b, c = soft_caps
    return b * torch.tanh(gate / b) * torch.sigmoid(gate) * c * torch.tanh(up / c)


def mxfp8(x):
    """By the format's definition: e4m3 has 3 bits after the point, down to 2^-6, and reaches 448."""
    runs = x.double().unflatten(-1, (-1, 32))
    scales = 2 ** (runs.abs().amax(-1, keepdim=True) / 448).log2().ceil().clamp(min=-127)
    steps = scales * 2 ** ((runs / scales).abs().log2().floor().clamp(min=-6) - 3)
    return ((runs / steps).round() * steps).flatten(-2)


def experts(x, expert_ids, weights, gate_up, down, activation, fp8_activations=False):
    rounded = mxfp8 if fp8_activations else torch.Tensor.double
    out = torch.zeros_like(x, dtype=torch.float64)
    for token, chosen in enumerate(expert_ids.tolist()):
        for expert, weight in zip(chosen, weights[token], strict=True):
            if 0 <= expert < len(down.values):
                gate, up = (expert_matrix(gate_up, expert) @ rounded(x[token])).chunk(2)
                out[token] += weight * expert_matrix(down, expert) @ rounded(activate(gate, up, activation.soft_caps))
    return out


def residual_mix(running, mix, norm, eps):
    """`running` already holds the update."""
    mixed = running.to(torch.float64, copy=True)
    for token in range(len(running) if mix else 0):
        candidates = torch.cat([mix.block_residuals[:, token], running[token, None]]).double()
        mixed[token] = (rms_norm(candidates, mix.norm, eps) @ mix.proj.double()).softmax(0) @ candidates
    return rms_norm(mixed, norm, eps)
