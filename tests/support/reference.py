"""A naive model: one sequence, one token at a time where there is a recurrence, no cache, FP64.

It shares no code with the engine, reads the checkpoint by its published names, and is itself checked
against the golden data. It stands in for golden data on checkpoints of other shapes.
"""

import json

import torch
import torch.nn.functional as F

from tests.kernels.reference import mxfp8
from tests.support.reference_weights import nearest_fp8, read_tensors, read_weight

FP32_ERROR = 2e-6  # of a normalised value


class Reference:
    def __init__(self, folder, layers=None, fp8_cache=False, fp8_weights=False, fp8_activations=False):
        self.fp8_cache, self.fp8_activations = fp8_cache, fp8_activations
        config = json.loads((folder / "config.json").read_text())
        self.config = config.get("text_config", config)
        self.layers = layers or self.config["num_hidden_layers"]
        self.tensors = read_tensors(folder, fp8_weights)

    def weight(self, name):
        return read_weight(self.tensors, name)

    def linear(self, name, x):
        return x @ self.weight(name).T

    def norm(self, name, x, eps=None):
        return self.weight(name) * x / (x.square().mean(-1, keepdim=True) + (eps or self.config["rms_norm_eps"])).sqrt()

    def mix(self, name, bank, running):
        if not self.config.get("attn_res_block_size"):
            return running
        rows = torch.cat([bank, running[None]])
        return (self.linear(f"{name}_proj", self.norm(f"{name}_norm", rows)).softmax(0) * rows).sum(0)

    def logits(self, token_ids, features=None):
        """[tokens, vocabulary]. Leaves the final bank, a list grown by concatenation, in `self.bank`.

        Leaves both readings of each layer's output in `self.taps`: the running sum, and what its successor mixes.
        Leaves each token's closest call between two experts or two positions in `self.router_margins`.

        features: images' rows, by the position of their first token
        """
        block = self.config.get("attn_res_block_size")
        running = self.weight("model.embed_tokens")[token_ids]
        for start, rows in (features or {}).items():
            running[start : start + len(rows)] = rows[: len(token_ids) - start]
        bank, self.router_margins = running[None][:0], torch.ones(len(token_ids))
        self.chosen = {}
        self.taps = {"prefix": [], "mixture": []}
        for index in range(self.layers):
            at = f"model.layers.{index}"
            x = self.norm(f"{at}.input_layernorm", self.mix(f"{at}.self_attention_res", bank, running))
            if block and index % block == 0:
                bank, running = torch.cat([bank, running[None]]), 0
            attention = self.mla if index + 1 in self.config["linear_attn_config"]["full_attn_layers"] else self.kda
            running = running + attention(f"{at}.self_attn", x)
            x = self.norm(f"{at}.post_attention_layernorm", self.mix(f"{at}.mlp_res", bank, running))
            dense = index < self.config["first_k_dense_replace"]
            running = running + (self.mlp(f"{at}.mlp", x) if dense else self.moe(f"{at}.block_sparse_moe", x))
            successor = f"layers.{index + 1}.self_attention_res" if index + 1 < self.layers else "output_attn_res"
            self.taps["prefix"].append(running)
            self.taps["mixture"].append(self.mix(f"model.{successor}", bank, running))
        self.bank = bank
        return self.linear("lm_head", self.norm("model.norm", self.mix("model.output_attn_res", bank, running)))

    def kda(self, at, x):
        config = self.config["linear_attn_config"]
        heads, dim, taps = config["num_heads"], config["head_dim"], config["short_conv_kernel_size"]

        def convolved(name):
            padded = F.pad(self.linear(f"{at}.{name}_proj", x).T, (taps - 1, 0))
            out = F.conv1d(padded, self.weight(f"{at}.{name}_conv1d"), groups=heads * dim)
            return F.silu(out.T).reshape(-1, heads, dim)

        q, k, v = map(convolved, "qkv")
        q = q / (q.square().sum(-1, keepdim=True) + 1e-6).sqrt() * dim**-0.5
        k = k / (k.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        z = self.linear(f"{at}.f_b_proj", self.linear(f"{at}.f_a_proj", x)) + self.tensors[f"{at}.dt_bias"]
        z, a = z.view(-1, heads, dim), self.tensors[f"{at}.A_log"].flatten()[:heads, None].double().exp()
        bound = config.get("gate_lower_bound")
        g = bound * (a * z).sigmoid() if bound else -a * F.softplus(z)
        beta = self.linear(f"{at}.b_proj", x).sigmoid()
        state, out = x.new_zeros(heads, dim, dim), []
        for t in range(len(x)):
            state = g[t].exp()[..., None] * state
            error = v[t] - torch.einsum("hkv,hk->hv", state, k[t])
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            out.append(torch.einsum("hkv,hk->hv", state, q[t]))
        if config.get("use_full_rank_gate"):
            gate = self.linear(f"{at}.g_proj", x)
        else:
            gate = self.linear(f"{at}.g_b_proj", self.linear(f"{at}.g_a_proj", x))
        return self.linear(f"{at}.o_proj", self.norm(f"{at}.o_norm", torch.stack(out)).flatten(1) * gate.sigmoid())

    def mla(self, at, x):
        heads, latent, nope = (self.config[key] for key in ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim"))
        if self.config["q_lora_rank"]:
            low_rank = self.norm(f"{at}.q_a_layernorm", self.linear(f"{at}.q_a_proj", x), 1e-6)
            q = self.linear(f"{at}.q_b_proj", low_rank)
        else:
            q = self.linear(f"{at}.q_proj", x)
        q, row = q.view(len(x), heads, -1), self.linear(f"{at}.kv_a_proj_with_mqa", x)
        row = torch.cat([self.norm(f"{at}.kv_a_layernorm", row[:, :latent], 1e-6), row[:, latent:]], dim=1)
        if self.fp8_cache:
            scale = float(self.tensors.get(f"{at}.k_scale", 1.0))
            row = self.in_fp8(row, scale)
        kv = self.linear(f"{at}.kv_b_proj", row[:, :latent]).view(len(x), heads, -1)
        k = torch.cat([kv[..., :nope], row[:, None, latent:].expand(-1, heads, -1)], dim=2)
        scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5
        seen = torch.ones(len(x), len(x)).tril().bool()
        if "dsa_config" in self.config:
            seen = self.chosen[at] = self.indexer(f"{at}.indexer", x, low_rank, seen)
        scores = scores.masked_fill(~seen, -torch.inf)
        out = torch.einsum("hqk,khd->qhd", scores.softmax(-1), kv[..., nope:]).flatten(1)
        if self.config.get("mla_use_output_gate"):
            out = out * self.linear(f"{at}.g_proj", x).sigmoid()
        return self.linear(f"{at}.o_proj", out)

    def indexer(self, at, x, low_rank, seen):
        """Returns which of the `seen` positions each token attends to."""
        heads, dim, top_k = (self.config["dsa_config"][f"index_{key}"] for key in ("num_heads", "head_dim", "topk"))
        k = self.linear(f"{at}.wk", x)
        k = self.norm(f"{at}.k_norm", k - k.mean(1, keepdim=True)) + self.tensors[f"{at}.k_norm.bias"]
        if self.fp8_cache:
            k = self.in_fp8(k, 2 ** (k.abs().amax(1, keepdim=True).clamp(min=1e-4) / 448).log2().ceil())
        products = torch.einsum("qhd,kd->qhk", self.linear(f"{at}.wq_b", low_rank).view(-1, heads, dim), k)
        scores = (
            torch.einsum("qh,qhk->qk", self.linear(f"{at}.weights_proj", x), products.relu()) / (dim * heads) ** 0.5
        )
        ranked, order = scores.masked_fill(~seen, -torch.inf).sort(descending=True, stable=True)
        if top_k < len(x):
            # Scores of exactly 0 tie in any precision, unless a product is close to its kink.
            kinks = products.abs().amin(1).masked_fill(~seen, 1).amin(1)
            last, following = ranked[:, top_k - 1], ranked[:, top_k]
            gaps = torch.where((last == 0) & (following == 0), kinks, last - following)
            self.router_margins = self.router_margins.minimum(gaps.nan_to_num(1.0))
        return torch.zeros_like(seen).scatter(1, order[:, :top_k], True) & seen

    def in_fp8(self, rows, scale):
        """A value that FP32 could round the other way is a close call, where an indexer's choice depends on it."""
        if "dsa_config" in self.config:
            below, above = (nearest_fp8((rows + error) / scale) for error in (-FP32_ERROR, FP32_ERROR))
            self.router_margins = self.router_margins.where((below == above).all(1), 0)
        return nearest_fp8(rows / scale) * scale

    def mlp(self, at, x, names=("gate_proj", "up_proj", "down_proj")):
        rounded = mxfp8 if self.fp8_activations and ".experts." in at else lambda values: values
        g, u = self.linear(f"{at}.{names[0]}", rounded(x)), self.linear(f"{at}.{names[1]}", rounded(x))
        if self.config["hidden_act"] == "silu":
            return self.linear(f"{at}.{names[2]}", rounded(F.silu(g) * u))
        b, c = self.config["activation_situ_beta"], self.config["activation_situ_linear_beta"]
        return self.linear(f"{at}.{names[2]}", rounded(b * (g / b).tanh() * g.sigmoid() * c * (u / c).tanh()))

    def moe(self, at, x):
        config, latent = self.config, self.config.get("routed_expert_hidden_size")
        s = self.linear(f"{at}.gate", x).sigmoid()
        ranked, order = (s + self.tensors[f"{at}.gate.e_score_correction_bias"]).sort(descending=True)
        chosen = order[:, : (count := config["num_experts_per_token"])]
        if count < config["num_experts"]:
            self.router_margins = self.router_margins.minimum(ranked[:, count - 1] - ranked[:, count])
        weights = torch.zeros_like(s).scatter(1, chosen, s.gather(1, chosen))
        if config["moe_renormalize"]:
            weights = weights / weights.sum(1, keepdim=True)
        inner = self.linear(f"{at}.routed_expert_down_proj", x) if latent else x
        y = config["routed_scaling_factor"] * sum(
            weights[:, e, None] * self.mlp(f"{at}.experts.{e}", inner, ("w1", "w3", "w2"))
            for e in range(config["num_experts"])
        )
        if latent:
            y = self.norm(f"{at}.routed_expert_norm", y) if config.get("latent_moe_use_norm") else y
            y = self.linear(f"{at}.routed_expert_up_proj", y)
        return y + self.mlp(f"{at}.shared_experts", x) if config["num_shared_experts"] else y

    def check_greedy(self, prompt, token_ids, logprobs, tolerance=1e-3):
        """Each token must be this model's likeliest after the ones before it, with the same log-probability."""
        rows = self.logits(prompt + token_ids[:-1])[len(prompt) - 1 :].log_softmax(1)
        assert rows.argmax(1).tolist() == token_ids
        assert (rows.amax(1) - torch.tensor(logprobs)).abs().max() < tolerance
