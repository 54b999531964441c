"""The miniature as it is trained: Qwen3.5's maths and parameter names, in few and large operations, with no cache."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCAB, HIDDEN, EPS = 1024, 128, 1e-6
LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]
HEADS, KV_HEADS, HEAD_DIM, ROTARY_DIM, THETA = 4, 2, 64, 16, 1e7
KEY_HEADS, VALUE_HEADS, DELTA_DIM, TAPS = 2, 4, 32, 4
EXPERTS, CHOSEN, WIDTH = 8, 2, 128
DRAFTS = 3
CHUNK = 64  # lengths are multiples of this

Past = list[tuple[Tensor, Tensor]]  # the keys and values of the earlier drafts


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class Norm(nn.Module):
    def __init__(self, size: int, offset: float = 1.0) -> None:
        super().__init__()
        self.weight, self.offset = nn.Parameter(torch.full((size,), 1 - offset)), offset

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), x.shape[-1:], self.weight + self.offset, EPS)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """q, k, v [rows, chunks, CHUNK, dim]; log decay g and beta [rows, chunks, CHUNK, 1]. All in fp32.

    Within a chunk that starts from state S, the values written are u - w S. So the next state is linear in S, and
    the only serial work is one small product a chunk.
    """
    g = g.cumsum(-2)
    later = torch.ones(CHUNK, CHUNK, dtype=torch.bool, device=g.device).triu(1)
    decay = (g - g.mT).masked_fill(later, -torch.inf).exp()
    system = ((beta * k) @ k.mT * decay).tril(-1)
    sides = beta * torch.cat([v, k * g.exp()], -1)
    u, w = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True).chunk(2, -1)
    total = g[:, :, -1:]
    lasting = (k * (total - g).exp()).mT
    kept, added = total.exp() * torch.eye(DELTA_DIM, device=g.device) - lasting @ w, lasting @ u
    states = [torch.zeros_like(added[:, 0])]
    for keep, add in zip(kept.unbind(1)[:-1], added.unbind(1)[:-1], strict=True):
        states.append(torch.baddbmm(add, keep, states[-1]))
    state = torch.stack(states, 1)
    return (q * g.exp()) @ state + (q @ k.mT * decay) @ (u - w @ state)


class DeltaNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        channels, values = (2 * KEY_HEADS + VALUE_HEADS) * DELTA_DIM, VALUE_HEADS * DELTA_DIM
        self.in_proj_qkv, self.in_proj_z = linear(HIDDEN, channels), linear(HIDDEN, values)
        self.in_proj_a, self.in_proj_b = linear(HIDDEN, VALUE_HEADS), linear(HIDDEN, VALUE_HEADS)
        self.conv1d = nn.Conv1d(channels, channels, TAPS, groups=channels, bias=False)
        self.A_log = nn.Parameter(torch.zeros(VALUE_HEADS))
        self.dt_bias = nn.Parameter(torch.linspace(-5, -1, VALUE_HEADS))  # memories of 150 tokens down to 3
        self.norm, self.out_proj = Norm(DELTA_DIM, offset=0.0), linear(values, HIDDEN)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, _ = x.shape
        windows = F.pad(self.in_proj_qkv(x), (0, 0, TAPS - 1, 0)).unfold(1, TAPS, 1)
        mixed = F.silu((windows * self.conv1d.weight[:, 0]).sum(-1)).view(batch, length, -1, DELTA_DIM)
        qk, v = mixed.split([2 * KEY_HEADS, VALUE_HEADS], 2)
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(VALUE_HEADS // KEY_HEADS, 2).chunk(2, 2)
        g = -self.A_log.exp() * F.softplus(self.in_proj_a(x) + self.dt_bias)
        parts = (q * DELTA_DIM**-0.5, k, v, g[..., None], self.in_proj_b(x).float().sigmoid()[..., None])
        with torch.autocast(x.device.type, enabled=False):
            out = delta_rule(*(p.transpose(1, 2).reshape(batch * VALUE_HEADS, -1, CHUNK, p.shape[-1]) for p in parts))
        out = self.norm(out).view(batch, VALUE_HEADS, length, DELTA_DIM).transpose(1, 2).flatten(2)
        return self.out_proj(out * F.silu(self.in_proj_z(x)))


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q_proj, self.o_proj = linear(HIDDEN, 2 * HEADS * HEAD_DIM), linear(HEADS * HEAD_DIM, HIDDEN)
        self.k_proj, self.v_proj = linear(HIDDEN, KV_HEADS * HEAD_DIM), linear(HIDDEN, KV_HEADS * HEAD_DIM)
        self.q_norm, self.k_norm = Norm(HEAD_DIM), Norm(HEAD_DIM)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        """Adds to `past`. Row t of a later draft sees rows up to t of the first draft, and only row t of the rest."""
        batch, length, _ = x.shape
        q, gate = self.q_proj(x).view(batch, length, HEADS, 2, HEAD_DIM).unbind(3)
        k, v = (project(x).view(batch, length, KV_HEADS, HEAD_DIM) for project in (self.k_proj, self.v_proj))
        rows = torch.arange(length, device=x.device)
        frequencies = THETA ** -(torch.arange(0, ROTARY_DIM, 2, device=x.device) / ROTARY_DIM)
        angles = (rows + len(past))[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()

        def turn(heads: Tensor) -> Tensor:
            a, b, rest = heads.split([ROTARY_DIM // 2, ROTARY_DIM // 2, HEAD_DIM - ROTARY_DIM], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).to(v.dtype)

        q, mask = turn(self.q_norm(q)).transpose(1, 2), None
        if past:
            mask = torch.cat([rows[:, None] >= rows] + [rows[:, None] == rows] * len(past), 1)
        past.append((turn(self.k_norm(k)), v))
        keys, values = (
            torch.cat(part, 1).repeat_interleave(HEADS // KV_HEADS, 2).transpose(1, 2)
            for part in zip(*past, strict=True)
        )
        out = F.scaled_dot_product_attention(q, keys, values, mask, is_causal=mask is None)
        return self.o_proj((out.transpose(1, 2) * gate.sigmoid()).flatten(2))


class Mixture(nn.Module):
    """Every expert reads every token, and the routing weights zero those that were not chosen."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.shared_expert_gate = linear(HIDDEN, EXPERTS), linear(HIDDEN, 1)
        self.experts = nn.ParameterDict(
            {
                "gate_proj": nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / (3 * HIDDEN) ** 0.5),
                "up_proj": nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / (3 * HIDDEN) ** 0.5),
                "down_proj": nn.Parameter(torch.randn(EXPERTS, HIDDEN, WIDTH) / (3 * WIDTH) ** 0.5),
            }
        )
        self.shared_expert = nn.ModuleDict(
            {"gate_proj": linear(HIDDEN, WIDTH), "up_proj": linear(HIDDEN, WIDTH), "down_proj": linear(WIDTH, HIDDEN)}
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and [2, EXPERTS]: each expert's share of the choices, and its mean probability."""
        probabilities = self.gate(x).float().softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(-1, probabilities.topk(CHOSEN).indices, 1.0)
        weights = probabilities * chosen
        weights = torch.cat([weights / weights.sum(-1, keepdim=True), self.shared_expert_gate(x).float().sigmoid()], -1)
        gate, up, down = (
            torch.cat([self.experts[name], self.shared_expert.get_parameter(f"{name}.weight")[None]])
            for name in ("gate_proj", "up_proj", "down_proj")
        )
        inner = F.silu(F.linear(x, gate.flatten(0, 1))) * F.linear(x, up.flatten(0, 1))
        inner = inner.unflatten(-1, (EXPERTS + 1, WIDTH)) * weights[..., None].to(inner.dtype)
        routing = torch.stack([chosen.mean((0, 1)) / CHOSEN, probabilities.mean((0, 1))])
        return F.linear(inner.flatten(2), down.transpose(0, 1).flatten(1)), routing


class Block(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm, self.mlp = Norm(HIDDEN), Norm(HIDDEN), Mixture()
        self.attends = kind == "full_attention"
        if self.attends:
            self.self_attn = Attention()
        else:
            self.linear_attn = DeltaNet()

    def forward(self, h: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        x = self.input_layernorm(h)
        h = h + (self.self_attn(x, past) if self.attends else self.linear_attn(x))
        out, routing = self.mlp(self.post_attention_layernorm(h))
        return h + out, routing


class DraftHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = Norm(HIDDEN), Norm(HIDDEN), Norm(HIDDEN)
        self.fc, self.layers = linear(2 * HIDDEN, HIDDEN), nn.ModuleList([Block("full_attention")])

    def forward(self, embedded: Tensor, h: Tensor, past: Past) -> tuple[Tensor, Tensor]:
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(h)], -1))
        x, routing = self.layers[0](x.float(), past)
        return self.norm(x), routing


class Miniature(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed_tokens, self.layers = nn.Embedding(VOCAB, HIDDEN), nn.ModuleList(map(Block, LAYER_TYPES))
        self.norm, self.lm_head, self.mtp = Norm(HIDDEN), linear(HIDDEN, VOCAB), DraftHead()
        nn.init.normal_(self.embed_tokens.weight, std=0.5)

    def forward(self, ids: Tensor) -> tuple[list[Tensor], Tensor]:
        """ids [batch, length + DRAFTS] to the logits of the model and of each draft, and each block's routing.

        Row t of logits[d], [batch, length, VOCAB], has read the ids up to t + d and predicts the next.
        """
        length, embedded, routings = ids.shape[1] - DRAFTS, self.embed_tokens(ids), []
        h = embedded[:, :length]
        for block in self.layers:
            h, routing = block(h, [])
            routings.append(routing)
        h = self.norm(h)
        logits = [self.lm_head(h)]
        past: Past = []
        for draft in range(1, DRAFTS + 1):
            h, routing = self.mtp(embedded[:, draft : draft + length], h, past)
            logits.append(self.lm_head(h))
            routings.append(routing)
        return logits, torch.stack(routings)
