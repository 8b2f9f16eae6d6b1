"""The recurrent state-space model: a GRU beside categorical latents."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer._config.schema import ModelConfig
from replaysvc_dreamer._model.distributions import draw_one_hot, mix_uniform
from replaysvc_dreamer._model.networks import NORM_EPS, Layers


class State(NamedTuple):
    """The model's state at one row: the GRU's vector, and the sampled categorical latents."""

    deterministic: Tensor
    """[..., deterministic]"""
    latents: Tensor
    """[..., latents · classes], one-hot within each latent."""

    def features(self) -> Tensor:
        """What the decoders and heads read."""
        return torch.cat([self.deterministic, self.latents], -1)


class RSSM(nn.Module):
    """Predicts the next state from an action (`imagine`), or infers it from an observation
    (`observe`).
    """

    def __init__(self, config: ModelConfig, embedding_size: int, action_size: int) -> None:
        super().__init__()
        self._config = config
        layers, size, hidden = Layers(config), config.deterministic, config.hidden
        latent_size = config.latents * config.classes
        self.start = nn.Parameter(torch.zeros(size))
        self.cell_input = layers.mlp(latent_size + action_size, hidden, 1)
        self.cell = nn.Sequential(
            layers.hidden(nn.Linear(hidden + size, 3 * size, bias=False)),
            nn.LayerNorm(3 * size, eps=NORM_EPS),
        )
        self.prior_head = layers.head(size, hidden, 1, latent_size)
        self.posterior_input = layers.hidden(nn.Linear(size + embedding_size, hidden, bias=False))
        self.posterior_head = nn.Sequential(
            nn.LayerNorm(hidden, eps=NORM_EPS),
            layers.activation(),
            layers.output(nn.Linear(hidden, latent_size)),
        )

    def compile_steps(self) -> None:
        """Compile one time step of each loop. Unrolled, a loop would take minutes to compile."""
        for name in ("_filter", "imagine"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False))

    def initial(self) -> State:
        """The learned state before an episode, with no batch axis. Its latents are the mode."""
        deterministic = self.start.tanh()
        return State(deterministic, self._sample(self.prior(deterministic), mode=True))

    def prior(self, deterministic: Tensor) -> Tensor:
        """Logits [..., latents, classes] of the latents before the observation is seen."""
        return self._split(self.prior_head(deterministic))

    def imagine(self, state: State, action: Tensor) -> State:
        """A state that may follow `state` under `action`, drawn from the prior."""
        deterministic = self._advance(state, action)
        return State(deterministic, self._sample(self.prior(deterministic)))

    def observe(
        self, embedding: Tensor, action: Tensor, is_first: Tensor, state: State | None = None
    ) -> tuple[State, Tensor]:
        """Filter sequences [B, T, ...] into their states and posterior logits.

        `action[:, t]` is the one that led to observation t, and `state` the one before row 0.
        """
        first = is_first.bool().unsqueeze(-1)
        # `where`, not a product with a mask: 0 · NaN would cross into the next episode.
        action = torch.where(first, 0.0, action)
        # The observation's share of the posterior layer needs no state: it stays out of the loop.
        state_weight, embedding_weight = self.posterior_input.weight.tensor_split(
            [self._config.deterministic], dim=1
        )
        evidence = functional.linear(embedding, embedding_weight)

        initial = self.initial()
        if state is None:
            state = State(*(part.repeat(len(first), 1) for part in initial))
        rows = []
        for reset, led_here, seen in zip(
            first.unbind(1), action.unbind(1), evidence.unbind(1), strict=True
        ):
            state, logits = self._filter(state, initial, reset, led_here, seen, state_weight)
            rows.append((*state, logits))
        deterministic, latents, logits = (torch.stack(part, 1) for part in zip(*rows, strict=True))
        return State(deterministic, latents), logits

    def _filter(
        self,
        state: State,
        initial: State,
        reset: Tensor,
        action: Tensor,
        evidence: Tensor,
        state_weight: Tensor,
    ) -> tuple[State, Tensor]:
        state = State(
            torch.where(reset, initial.deterministic, state.deterministic),
            torch.where(reset, initial.latents, state.latents),
        )
        deterministic = self._advance(state, action)
        hidden = torch.addmm(evidence, deterministic, state_weight.T)
        logits = self._split(self.posterior_head(hidden))
        return State(deterministic, self._sample(logits)), logits

    def _advance(self, state: State, action: Tensor) -> Tensor:
        x = self.cell_input(torch.cat([state.latents, action], -1))
        # The state stays float32 under mixed precision: its errors would add up over time.
        gates = self.cell(torch.cat([x, state.deterministic], -1)).float()
        reset, candidate, update = gates.chunk(3, -1)
        candidate = torch.tanh(reset.sigmoid() * candidate)
        # The bias of -1 makes a fresh cell keep most of its state.
        return torch.lerp(state.deterministic, candidate, torch.sigmoid(update - 1))

    def _split(self, logits: Tensor) -> Tensor:
        return torch.unflatten(logits, -1, (self._config.latents, self._config.classes))

    def _sample(self, logits: Tensor, mode: bool = False) -> Tensor:
        return draw_one_hot(mix_uniform(logits, self._config.unimix), mode).flatten(-2)
