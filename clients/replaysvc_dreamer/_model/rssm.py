"""The recurrent state-space model: a GRU beside categorical latents."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer._config.schema import ModelConfig
from replaysvc_dreamer._model.distributions import draw_one_hot
from replaysvc_dreamer._model.networks import BlockLinear, Layers
from replaysvc_dreamer.losses import mixed_probs


class State(NamedTuple):
    """The model's state at one row: the GRU's vector, and the sampled categorical latents."""

    deterministic: Tensor
    """[..., deterministic]"""
    latents: Tensor
    """[..., latents · classes], one-hot within each latent."""

    def features(self) -> Tensor:
        """What the decoders and heads read."""
        return torch.cat([self.deterministic, self.latents], -1)


class BlockGRU(nn.Module):
    """DreamerV3's GRU. Its large matrices are block diagonal, and a narrow layer joins the blocks.

    So the state can be wide without its weights growing with the square of its width.
    """

    def __init__(self, config: ModelConfig, action_size: int) -> None:
        super().__init__()
        layers, size, hidden = Layers(config), config.deterministic, config.hidden
        blocks = math.gcd(config.blocks, size)
        self.from_state = layers.mlp(size, hidden, 1)
        self.from_latents = layers.mlp(config.latents * config.classes, hidden, 1)
        self.from_action = layers.mlp(action_size, hidden, 1) if action_size else nn.Identity()
        # Each block reads its own part of the state and all of these embeddings. Two layers that
        # are summed do that with no copy of the embeddings for each block.
        embedded = (3 if action_size else 2) * hidden
        fan = size + blocks * embedded
        self.shared = layers.hidden(nn.Linear(embedded, size, bias=False), fan)
        self.own = layers.hidden(BlockLinear(size, size, blocks), fan)
        self.finish = nn.Sequential(layers.norm(size), layers.activation())
        self.gates = layers.hidden(BlockLinear(size, 3 * size, blocks))

    def forward(self, state: State, action: Tensor) -> Tensor:
        """The gates [N, blocks, 3 · size / blocks], for an `action` from `from_action`."""
        parts = [self.from_state(state.deterministic), self.from_latents(state.latents), action]
        per_block = self.own(state.deterministic).transpose(0, 1)
        hidden = self.shared(torch.cat(parts, -1)).view(per_block.shape) + per_block
        gates: Tensor = self.gates(self.finish(hidden.flatten(1)))
        return gates.transpose(0, 1)


class RSSM(nn.Module):
    """Predicts the next state from an action (`imagine`), or infers it from an observation
    (`observe`).
    """

    def __init__(self, config: ModelConfig, embedding_size: int, action_size: int) -> None:
        super().__init__()
        self._config = config
        layers, size, hidden = Layers(config), config.deterministic, config.hidden
        latent_size = config.latents * config.classes
        self.cell: nn.Module
        if config.blocks:
            self.register_buffer("start", torch.zeros(size), persistent=False)
            self.cell = BlockGRU(config, action_size)
        else:
            self.start = nn.Parameter(torch.zeros(size))
            self.cell_input = layers.mlp(latent_size + action_size, hidden, 1)
            self.cell = nn.Sequential(layers.linear(hidden + size, 3 * size), layers.norm(3 * size))
        self.prior_head = layers.head(size, hidden, config.prior_layers, latent_size)
        self.posterior_input = layers.linear(size + embedding_size, hidden)
        self.posterior_head = nn.Sequential(
            layers.norm(hidden), layers.activation(), layers.output(nn.Linear(hidden, latent_size))
        )

    def compile_steps(self) -> None:
        """Compile one time step of each loop. Unrolled, a loop would take minutes to compile."""
        for name in ("_filter", "imagine"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False))

    def initial(self) -> State:
        """The state before an episode, with no batch axis.

        The block GRU's is zero. The dense one's is learned, and its latents are the prior's mode.
        """
        if self._config.blocks:
            latent_size = self._config.latents * self._config.classes
            return State(self.start, self.start.new_zeros(latent_size))
        deterministic = self.start.tanh()
        return State(deterministic, self._sample(self.prior(deterministic), mode=True))

    def prior(self, deterministic: Tensor) -> Tensor:
        """Logits [..., latents, classes] of the latents before the observation is seen."""
        return self._split(self.prior_head(deterministic))

    def imagine(self, state: State, action: Tensor) -> State:
        """A state that may follow `state` under `action`, drawn from the prior."""
        deterministic = self._advance(state, self._embed(action))
        return State(deterministic, self._sample(self.prior(deterministic)))

    def observe(
        self, embedding: Tensor, action: Tensor, is_first: Tensor, state: State | None = None
    ) -> tuple[State, Tensor]:
        """Filter sequences [B, T, ...] into their states and posterior logits.

        `action[:, t]` is the one that led to observation t, and `state` the one before row 0.
        """
        first = is_first.bool().unsqueeze(-1)
        # `where`, not a product with a mask: 0 · NaN would cross into the next episode.
        action = self._embed(torch.where(first, 0.0, action))
        # The observation's share of the posterior layer needs no state: it stays out of the loop.
        state_weight, embedding_weight = self.posterior_input.weight.tensor_split(
            [self._config.deterministic], dim=1
        )
        evidence = functional.linear(embedding, embedding_weight, self.posterior_input.bias)
        state_weight = state_weight.T.to(evidence.dtype)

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
        hidden = torch.addmm(evidence, deterministic, state_weight)
        logits = self._split(self.posterior_head(hidden))
        return State(deterministic, self._sample(logits)), logits

    def _embed(self, action: Tensor) -> Tensor:
        """What the GRU does with actions alone, so that a sequence's are done at once."""
        return self.cell.from_action(action) if isinstance(self.cell, BlockGRU) else action

    def _advance(self, state: State, action: Tensor) -> Tensor:
        if self._config.blocks:
            gates = self.cell(state, action)
        else:
            x = self.cell_input(torch.cat([state.latents, action], -1))
            gates = self.cell(torch.cat([x, state.deterministic], -1))
        # The state stays float32 under mixed precision: its errors would add up over time.
        reset, candidate, update = gates.float().chunk(3, -1)
        candidate = torch.tanh(reset.sigmoid() * candidate)
        earlier = state.deterministic.view(candidate.shape)
        # The bias of -1 makes a fresh cell keep most of its state.
        return torch.lerp(earlier, candidate, torch.sigmoid(update - 1)).flatten(1)

    def _split(self, logits: Tensor) -> Tensor:
        return torch.unflatten(logits, -1, (self._config.latents, self._config.classes))

    def _sample(self, logits: Tensor, mode: bool = False) -> Tensor:
        return draw_one_hot(mixed_probs(logits, self._config.unimix), mode).flatten(-2)
