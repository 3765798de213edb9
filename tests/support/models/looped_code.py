"""Stands in for the code in Ouro's and Huginn's repositories: their weights' names, and their sums written plainly.

It shares nothing with Flash's classes, takes one sequence, and gives every loop's logits as `hidden_states`.
"""

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class OuroConfig(PreTrainedConfig):
    model_type = "ouro"


class RavenConfig(PreTrainedConfig):
    model_type = "huginn_raven"


def parts(**modules):
    return nn.ModuleDict(modules)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def norms(width, *names):
    return {name: nn.RMSNorm(width, 1e-6) for name in names}


def rotated(heads, base, pair_of):
    """`pair_of(i)` gives the two places in a head that turn together at the i-th frequency."""
    size = heads.shape[-1]
    turned = heads.clone()
    for number in range(size // 2):
        angle = torch.arange(len(heads))[:, None] / base ** (2 * number / size)
        (x, y) = pair_of(number)
        turned[..., x] = heads[..., x] * angle.cos() - heads[..., y] * angle.sin()
        turned[..., y] = heads[..., y] * angle.cos() + heads[..., x] * angle.sin()
    return turned


def attend(query, key, value):
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value).flatten(1)


def output(loops):
    return CausalLMOutputWithPast(logits=loops[-1][None], hidden_states=loops)


class OuroForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = OuroConfig

    def __init__(self, config):
        super().__init__(config)
        width = config.hidden_size
        inner = config.intermediate_size
        layers = nn.ModuleList(
            parts(
                self_attn=parts(**{f"{name}_proj": linear(width, width) for name in "qkvo"}),
                mlp=parts(gate_proj=linear(width, inner), up_proj=linear(width, inner), down_proj=linear(inner, width)),
                **norms(width, "input_layernorm", "input_layernorm_2"),
                **norms(width, "post_attention_layernorm", "post_attention_layernorm_2"),
            )
            for _ in range(config.num_hidden_layers)
        )
        tokens = nn.Embedding(config.vocab_size, width)
        self.model = parts(
            embed_tokens=tokens, layers=layers, early_exit_gate=nn.Linear(width, 1), **norms(width, "norm")
        )
        self.lm_head = linear(width, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, **_):
        hidden = self.model.embed_tokens(input_ids[0])
        loops = []
        size = self.config.head_dim
        for _ in range(self.config.total_ut_steps):
            for layer in self.model.layers:
                read = layer.input_layernorm(hidden)
                mlp = layer.mlp
                q, k, v = (layer.self_attn[f"{name}_proj"](read).view(len(read), -1, size) for name in "qkv")
                q, k = (rotated(x, self.config.rope_theta, lambda i: (i, i + size // 2)) for x in (q, k))
                hidden = hidden + layer.input_layernorm_2(layer.self_attn.o_proj(attend(q, k, v)))
                read = layer.post_attention_layernorm(hidden)
                fed = mlp.down_proj(nn.functional.silu(mlp.gate_proj(read)) * mlp.up_proj(read))
                hidden = hidden + layer.post_attention_layernorm_2(fed)
            hidden = self.model.norm(hidden)
            loops.append(self.lm_head(hidden))
        return output(loops)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.n_embd
        inner = config.intermediate_size
        self.config = config
        self.attn = parts(Wqkv=linear(width, 3 * width), proj=linear(width, width))
        self.attn.qk_bias = nn.Parameter(torch.zeros(2, 1, config.n_heads, width // config.n_heads))
        self.mlp = parts(fc=linear(width, 2 * inner), proj=linear(inner, width))
        self.norm_1, self.norm_2, self.norm_3, self.norm_4 = norms(width, *"1234").values()

    def forward(self, hidden):
        q, k, v = (x.view(len(x), self.config.n_heads, -1) for x in self.attn.Wqkv(self.norm_1(hidden)).chunk(3, -1))
        biased = q + self.attn.qk_bias[0], k + self.attn.qk_bias[1]
        q, k = (rotated(x, self.config.rope_base, lambda i: (2 * i, 2 * i + 1)) for x in biased)
        hidden = self.norm_2(self.attn.proj(attend(q, k, v)) + hidden)
        gate, up = self.mlp.fc(self.norm_3(hidden)).chunk(2, -1)
        return self.norm_4(self.mlp.proj(nn.functional.silu(gate) * up) + hidden)


class RavenForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = RavenConfig
    _tied_weights_keys = {"lm_head.weight": "transformer.wte.weight"}  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        width = config.n_embd
        counts = config.n_layers_in_prelude, config.n_layers_in_recurrent_block, config.n_layers_in_coda
        prelude, core, coda = (nn.Sequential(*(Block(config) for _ in range(count))) for count in counts)
        stacks = {"prelude": prelude, "adapter": linear(2 * width, width), "core_block": core, "coda": coda}
        self.transformer = parts(wte=nn.Embedding(config.vocab_size, width), **stacks, **norms(width, "ln_f"))
        self.lm_head = linear(width, config.vocab_size)
        self.register_buffer("freqs_cis", torch.zeros(1))
        self.post_init()

    def get_input_embeddings(self):
        return self.transformer.wte

    def forward(self, input_ids, input_states, **_):
        body = self.transformer
        state = input_states[0]
        loops = []
        read = body.prelude(body.wte(input_ids[0]) * self.config.n_embd**0.5)
        for _ in range(self.config.mean_recurrence):
            state = body.core_block(body.adapter(torch.cat([state, read], -1)))
            loops.append(self.lm_head(body.ln_f(body.coda(body.ln_f(state)))))
        return output(loops)
