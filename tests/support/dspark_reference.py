"""A naive DSpark drafter: one sequence, no cache, FP64.

It shares no code with the engine or with training, and reads the checkpoint by its published names.
"""

import json
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file


class Proposal(NamedTuple):
    logits: torch.Tensor  # [K, vocabulary], with the Markov bias and without noise
    drafts: list[int]
    confidences: torch.Tensor | None  # [K]: each draft's own, not their running product


def yarn(rope, dim):
    """The frequency of each adjacent pair, the factor on the softmax scale, and that on cosine and sine."""
    theta, factor, original = rope["rope_theta"], rope["factor"], rope["original_max_position_embeddings"]

    def pair_turning(times):
        return dim / 2 * math.log(original / (2 * math.pi * times), theta)

    first, last = max(math.floor(pair_turning(rope["beta_fast"])), 0), math.ceil(pair_turning(rope["beta_slow"]))
    pair = torch.arange(dim // 2, dtype=torch.float64)
    stretched = ((pair - first) / (last - first)).clamp(0, 1)
    frequencies = theta ** (-2 * pair / dim) * (1 - stretched + stretched / factor)
    of_rope, of_all = (1 + 0.1 * rope[key] * math.log(factor) for key in ("mscale", "mscale_all_dim"))
    return frequencies, of_all**2, of_rope / of_all * rope.get("attn_factor", 1)


class DSparkReference:
    def __init__(self, folder, target, reading="prefix"):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {name: tensor.double() for name, tensor in load_file(folder / "model.safetensors").items()}
        self.target, self.reading = target, reading
        rope = yarn(self.config["rope_parameters"], self.config["qk_rope_head_dim"])
        self.frequencies, self.sharpening, self.amplitude = rope

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        mean_square = x.square().mean(-1, keepdim=True)
        return self.tensors[f"{name}.weight"] * x / (mean_square + self.config["rms_norm_eps"]).sqrt()

    def rotate(self, x, positions):
        """`x` is [tokens, heads, dim]."""
        angles = positions.clamp(max=self.config["max_position_embeddings"] - 1)[:, None, None] * self.frequencies
        even, odd = x[..., 0::2], x[..., 1::2]
        turned = even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()
        return self.amplitude * torch.stack(turned, dim=-1).flatten(-2)

    def context(self, token_ids):
        """A row for each token. None depends on a later token, so the rows of a text serve all its prefixes."""
        self.target.logits(token_ids)
        taps = [self.target.taps[self.reading][layer] for layer in self.config["target_layer_ids"]]
        return self.norm("context_norm", self.linear("context_proj", torch.cat(taps, dim=1)))

    def attention(self, at, block, context, positions):
        """`positions` are the context's and then the block's. A query sees all of both, unless the block is causal."""
        heads, latent, nope = (self.config[key] for key in ("num_attention_heads", "kv_lora_rank", "qk_nope_head_dim"))
        q = self.linear(f"{at}.q_b_proj", self.norm(f"{at}.q_a_layernorm", self.linear(f"{at}.q_a_proj", block)))
        q = q.view(len(block), heads, -1)
        q = torch.cat([q[..., :nope], self.rotate(q[..., nope:], positions[len(context) :])], dim=2)
        rows = self.linear(f"{at}.kv_a_proj_with_mqa", torch.cat([context, block]))
        kv = self.linear(f"{at}.kv_b_proj", self.norm(f"{at}.kv_a_layernorm", rows[:, :latent]))
        kv = kv.view(len(rows), heads, -1)
        k = torch.cat([kv[..., :nope], self.rotate(rows[:, None, latent:], positions).expand(-1, heads, -1)], dim=2)
        scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[2] ** -0.5 * self.sharpening
        if self.config.get("dflash_config", {}).get("causal"):
            scores[:, positions[len(context) :, None] < positions] = -math.inf
        return self.linear(f"{at}.o_proj", torch.einsum("hqk,khd->qhd", scores.softmax(-1), kv[..., nope:]).flatten(1))

    def propose(self, token_ids, count, first_visible=0, noise=None, context=None):
        """`token_ids` end in the anchor. `noise`, [count, vocabulary], is added to the logits before the argmax."""
        known, anchor = len(token_ids) - 1, token_ids[-1]
        context = (self.context(token_ids[:-1]) if context is None else context)[first_visible:known]
        positions = torch.arange(first_visible, known + count)
        x = self.target.weight("model.embed_tokens")[[anchor] + [self.config["mask_token_id"]] * (count - 1)]
        for index in range(self.config["num_hidden_layers"]):
            at = f"layers.{index}"
            x = x + self.attention(f"{at}.self_attn", self.norm(f"{at}.input_layernorm", x), context, positions)
            y = self.norm(f"{at}.post_attention_layernorm", x)
            inner = F.silu(self.linear(f"{at}.mlp.gate_proj", y)) * self.linear(f"{at}.mlp.up_proj", y)
            x = x + self.linear(f"{at}.mlp.down_proj", inner)
        hidden = self.norm("final_norm", x)

        logits, chain, embedding = self.target.linear("lm_head", hidden), [anchor], "markov_head.markov_w1.weight"
        for row in range(count):
            logits[row] += self.linear("markov_head.markov_w2", self.tensors[embedding][chain[-1]])
            chain.append(int((logits[row] if noise is None else logits[row] + noise[row]).argmax()))
        return Proposal(logits, chain[1:], self.confidences(hidden, self.tensors[embedding][chain[:-1]]))

    def confidences(self, hidden, markov):
        if not self.config["enable_confidence_head"]:
            return None
        inputs = torch.cat([hidden, markov], dim=1) if self.config["confidence_head_with_markov"] else hidden
        return (self.linear("confidence_head.proj", inputs)[:, 0] + self.tensors["confidence_head.proj.bias"]).sigmoid()
