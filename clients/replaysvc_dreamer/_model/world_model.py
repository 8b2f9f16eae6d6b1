"""The world model: encoders, dynamics, decoders and heads, and the terms of its loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer._config.schema import Config, ModelConfig
from replaysvc_dreamer._model.images import ImageDecoder, ImageEncoder
from replaysvc_dreamer._model.inputs import Batch, Inputs, masked
from replaysvc_dreamer._model.latents import start_state
from replaysvc_dreamer._model.networks import Layers, ScalarHead, regression_loss
from replaysvc_dreamer._model.rssm import RSSM, State
from replaysvc_dreamer.losses import continue_loss, kl_loss

_OWN_TERMS = ("reward", "continue", "kl", "actor", "critic", "replay_critic")


class Output(NamedTuple):
    """A pass over a batch: the loss terms, the posterior states, and the reconstructed frames."""

    terms: dict[str, Tensor]
    """Each term of the loss, [B, T]: one for each observation field, `reward`, `continue`, `kl`."""
    states: State
    """The posterior states, [B, T, ...]."""
    frames: dict[str, Tensor]
    """Each image field's reconstruction, laid out as `Image.read` gives it. No gradients."""


class Encoder(nn.Module):
    """Every observation of a row as one vector of `size` elements."""

    def __init__(self, inputs: Inputs, config: ModelConfig) -> None:
        super().__init__()
        self._inputs = inputs
        layers = Layers(config)
        # A list, since a field's name may hold characters that a module's may not.
        encoders = [ImageEncoder(image, config) for image in inputs.images]
        self.images = nn.ModuleList(encoders)
        self.size = sum(encoder.size for encoder in encoders)
        if inputs.vectors:
            size = sum(vector.size for vector in inputs.vectors)
            self.vectors = layers.mlp(size, config.vector_width, config.vector_layers)
            self.size += config.vector_width

    def forward(self, batch: Batch) -> tuple[Tensor, list[Tensor]]:
        """The embedding [B, T, size], and the scaled pixels of each image."""
        pixels = [image.read(batch) for image in self._inputs.images]
        parts = [
            masked(encoder(real).view(*batch["is_first"].shape, -1), batch, image.name)
            for image, encoder, real in zip(self._inputs.images, self.images, pixels, strict=True)
        ]
        if self._inputs.vectors:
            values = [masked(item.encode(batch), batch, item.name) for item in self._inputs.vectors]
            parts.append(self.vectors(torch.cat(values, -1)))
        return torch.cat(parts, -1), pixels


class WorldModel(nn.Module):
    """The encoder, the RSSM, and the heads that predict observations, reward and continuation.

    Has the parts that `inputs` calls for and no others, so every parameter gets a gradient.
    """

    def __init__(self, inputs: Inputs, config: Config) -> None:
        super().__init__()
        self.inputs = inputs
        model, layers = config.model, Layers(config.model)
        self._vector_loss = model.vector_head
        self._loss, self._unimix = config.loss, model.unimix

        self.encoder = Encoder(inputs, model)
        self.dynamics = RSSM(model, self.encoder.size, inputs.action_size)
        self.image_decoders = nn.ModuleList(ImageDecoder(image, model) for image in inputs.images)
        if inputs.vectors:
            size = sum(vector.size for vector in inputs.vectors)
            self.vector_decoder = layers.head(
                model.state_size, model.vector_width, model.vector_layers, size
            )
        if inputs.rewards:
            whole = model.reward_input == "state"
            self._reward_inputs = model.state_size if whole else model.deterministic
            self.reward_head = ScalarHead(
                model.reward_head, model, inputs.rewards, model.reward_layers, self._reward_inputs
            )
        if inputs.has_terminal:
            self.continue_head = layers.state_head(1, layers=model.reward_layers)

    def forward(self, batch: Batch) -> Output:
        """Filter a batch [B, T, ...] of rows, as stored, and score the predictions of them.

        An absent value is no input, and adds nothing to the loss.
        """
        inputs, loss = self.inputs, self._loss
        shape = batch["is_first"].shape
        embedding, pixels = self.encoder(batch)
        states, posterior = self.dynamics.observe(
            embedding, inputs.encode_actions(batch), batch["is_first"], start_state(batch)
        )
        features = states.features()

        terms, frames = {}, {}
        for image, decoder, real in zip(inputs.images, self.image_decoders, pixels, strict=True):
            decoded = decoder(features.flatten(0, 1)).float()
            # One kernel each way, where subtracting and squaring make five copies of the frames.
            error = functional.mse_loss(decoded, real, reduction="none")
            error = masked(error.sum((1, 2, 3)).view(shape), batch, image.name)
            terms[_term(image.name)] = loss.image_scale * error
            frames[image.name] = decoded.detach()
        if inputs.vectors:
            parts = self.vector_decoder(features).split([item.size for item in inputs.vectors], -1)
            for vector, part in zip(inputs.vectors, parts, strict=True):
                error = regression_loss(self._vector_loss, part, vector.read(batch))
                terms[_term(vector.name)] = loss.vector_scale * masked(
                    error.sum(-1), batch, vector.name
                )
        if inputs.rewards:
            error = self.reward_head.loss(self._reward_outputs(features), batch["reward"])
            terms["reward"] = loss.reward_scale * masked(error, batch, "reward")
        if inputs.has_terminal:
            logit = self.continue_head(features).squeeze(-1)
            terms["continue"] = continue_loss(logit, batch["is_terminal"])
        prior = self.dynamics.prior(states.deterministic)
        terms["kl"] = kl_loss(
            posterior,
            prior,
            dynamics_scale=loss.dynamics_scale,
            representation_scale=loss.representation_scale,
            free_nats=loss.free_nats,
            unimix=self._unimix,
        )
        for action in inputs.actions if inputs.optional else ():
            # A move whose action is unknown says nothing of what any action does.
            known = masked(terms["kl"], batch, action.name)
            terms["kl"] = torch.where(batch["is_first"].bool(), terms["kl"], known)
        return Output(terms, states, frames)

    def reward(self, features: Tensor) -> Tensor:
        """The predicted reward for arriving at each state."""
        return self.reward_head.mean(self._reward_outputs(features))

    def continuation(self, features: Tensor) -> Tensor:
        """The predicted chance that each state is not terminal."""
        if not self.inputs.has_terminal:
            return features.new_ones(features.shape[:-1])
        logit: Tensor = self.continue_head(features)
        return logit.squeeze(-1).float().sigmoid()

    def _reward_outputs(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.reward_head(features[..., : self._reward_inputs])
        return outputs


def _term(field: str) -> str:
    """An observation's term has the field's name, unless the agent's own terms have taken it."""
    return f"observation/{field}" if field in _OWN_TERMS else field
