"""The recurrent state-space model: a GRU beside categorical latents."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer.config import ModelConfig
from replaysvc_dreamer.layers import NORM_EPS, head, init_hidden, init_output, mlp


class State(NamedTuple):
    deterministic: Tensor
    """[..., deterministic]"""
    latents: Tensor
    """[..., latents · classes], one-hot within each latent."""

    def features(self) -> Tensor:
        """What the decoders and heads read."""
        return torch.cat([self.deterministic, self.latents], -1)


class Dynamics(nn.Module):
    def __init__(self, config: ModelConfig, embedding_size: int, action_size: int) -> None:
        super().__init__()
        self._config = config
        size, hidden = config.deterministic, config.hidden
        latent_size = config.latents * config.classes
        self.start = nn.Parameter(torch.zeros(size))
        self.cell_input = mlp(latent_size + action_size, hidden, 1)
        self.cell = nn.Sequential(
            init_hidden(nn.Linear(hidden + size, 3 * size, bias=False)),
            nn.LayerNorm(3 * size, eps=NORM_EPS),
        )
        self.prior_head = head(size, hidden, 1, latent_size)
        self.posterior_input = init_hidden(nn.Linear(size + embedding_size, hidden, bias=False))
        self.posterior_head = nn.Sequential(
            nn.LayerNorm(hidden, eps=NORM_EPS),
            nn.SiLU(),
            init_output(nn.Linear(hidden, latent_size)),
        )

    def initial(self) -> State:
        """The learned state before an episode, with no batch axis. Its latents are the mode."""
        deterministic = self.start.tanh()
        return State(deterministic, self._sample(self.prior(deterministic), noise=1.0))

    def advance(self, state: State, action: Tensor) -> Tensor:
        """The deterministic vector that follows `state` under `action`."""
        x = self.cell_input(torch.cat([state.latents, action], -1))
        reset, candidate, update = self.cell(torch.cat([x, state.deterministic], -1)).chunk(3, -1)
        candidate = torch.tanh(reset.sigmoid() * candidate)
        # The bias of -1 makes a fresh cell keep most of its state.
        return torch.lerp(state.deterministic, candidate, torch.sigmoid(update - 1))

    def prior(self, deterministic: Tensor) -> Tensor:
        """Logits [..., latents, classes] of the latents before the observation is seen."""
        return self._split(self.prior_head(deterministic))

    def observe(self, embedding: Tensor, action: Tensor, is_first: Tensor) -> tuple[State, Tensor]:
        """Filter sequences [B, T, ...] into their states and posterior logits.

        `action[:, t]` is the one that led to observation t.
        """
        config = self._config
        batch_size, length = is_first.shape
        first = is_first.bool().unsqueeze(-1)
        # `where`, not a product with a mask: 0 · NaN would cross into the next episode.
        action = torch.where(first, 0.0, action)
        # The observation's share of the posterior layer needs no state: it stays out of the loop.
        state_weight, embedding_weight = self.posterior_input.weight.tensor_split(
            [config.deterministic], dim=1
        )
        evidence = functional.linear(embedding, embedding_weight)
        noise = torch.empty(
            (length, batch_size, config.latents, config.classes), device=embedding.device
        ).exponential_()

        initial = self.initial()
        state = State(*(part.expand(batch_size, -1) for part in initial))
        rows = []
        for reset, led_here, seen, draw in zip(
            first.unbind(1), action.unbind(1), evidence.unbind(1), noise, strict=True
        ):
            state = State(
                torch.where(reset, initial.deterministic, state.deterministic),
                torch.where(reset, initial.latents, state.latents),
            )
            deterministic = self.advance(state, led_here)
            hidden = torch.addmm(seen, deterministic, state_weight.T)
            logits = self._split(self.posterior_head(hidden))
            state = State(deterministic, self._sample(logits, draw))
            rows.append((*state, logits))
        deterministic, latents, logits = (torch.stack(part, 1) for part in zip(*rows, strict=True))
        return State(deterministic, latents), logits

    def _split(self, logits: Tensor) -> Tensor:
        return torch.unflatten(logits, -1, (self._config.latents, self._config.classes))

    def _sample(self, logits: Tensor, noise: Tensor | float) -> Tensor:
        """One-hot draws with straight-through gradients, flattened.

        With exponential `noise`, argmax(probs / noise) is a draw from `probs`.
        """
        unimix = self._config.unimix
        probs = logits.softmax(-1) * (1 - unimix) + unimix / self._config.classes
        fixed = probs.detach()
        choice = torch.zeros_like(fixed).scatter_(-1, (fixed / noise).argmax(-1, keepdim=True), 1.0)
        return (choice + (probs - fixed)).flatten(-2)
