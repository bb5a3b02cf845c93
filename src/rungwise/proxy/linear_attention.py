"""Linear attention with a fixed decay per head: Lightning Attention, arXiv:2401.04658.

Position t gets the sum over s <= t of exp(-rate (t - s)) (q_t . k_s) v_s. Tensors are (batch,
heads, positions, head size).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rungwise.core.shape import LINEAR_ATTENTION_CHUNK


def decay_rates(heads: int) -> Tensor:
    """ALiBi's slopes, centred so that any number of heads spans the same 1 to 256 positions."""
    return torch.exp2(-8 * (torch.arange(heads) + 0.5) / heads)


class LinearAttention(nn.Module):
    """Within a chunk, positions see each other directly; earlier chunks reach them as one state."""

    within: Tensor
    since_start: Tensor
    until_end: Tensor
    per_chunk: Tensor

    def __init__(self, rates: Tensor, seq_len: int, scale: float) -> None:
        super().__init__()
        self.chunk = min(seq_len, LINEAR_ATTENTION_CHUNK)
        rates, position = rates.view(-1, 1, 1, 1), torch.arange(self.chunk)[:, None]
        decays = {
            "within": (-rates * (position - position.T).abs()).exp().tril() * scale,
            "since_start": (-rates * (position + 1)).exp() * scale,
            "until_end": (-rates * position.flip(0)).exp(),
            "per_chunk": (-rates * self.chunk).exp(),
        }
        for name, decay in decays.items():
            self.register_buffer(name, decay, persistent=False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The result is fp32."""
        heads, positions, dtype = q.shape[1], q.shape[2], q.dtype
        q, k, v = (self._in_chunks(x, heads) for x in (q, k, v))
        mixed = (((q @ k.mT) * self.within).to(dtype) @ v).float()
        if positions > self.chunk:
            added = (k * self.until_end).to(dtype).mT @ v
            mixed = mixed + (q @ self._states(added.float()).to(dtype)) * self.since_start
        return mixed.flatten(2, 3)[:, :, :positions]

    def _in_chunks(self, x: Tensor, heads: int) -> Tensor:
        x = x.repeat_interleave(heads // x.shape[1], dim=1)  # each query head has its own decay
        padded = functional.pad(x, (0, 0, 0, -x.shape[2] % self.chunk))
        return torch.unflatten(padded, 2, (-1, self.chunk))

    def _states(self, added: Tensor) -> Tensor:
        """The state before each chunk. By doubling, since the compiler would unroll a loop."""
        states, decay, reach = _delayed(added, 1), self.per_chunk, 1
        while reach < added.shape[2] - 1:
            states = states + decay * _delayed(states, reach)
            decay, reach = decay.square(), 2 * reach
        return states


def _delayed(x: Tensor, chunks: int) -> Tensor:
    return functional.pad(x[:, :, :-chunks], (0, 0, 0, 0, chunks, 0))
