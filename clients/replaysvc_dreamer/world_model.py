"""The world model: encoders, dynamics, decoders and heads, and the terms of its loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from replaysvc_dreamer.config import ModelConfig
from replaysvc_dreamer.convolution import ImageDecoder, ImageEncoder
from replaysvc_dreamer.dynamics import Dynamics, State
from replaysvc_dreamer.inputs import Batch, Inputs
from replaysvc_dreamer.layers import head, mlp
from replaysvc_dreamer.losses import continue_loss, kl_loss, symlog_loss, twohot_loss


class Output(NamedTuple):
    terms: dict[str, Tensor]
    """Each term of the loss, [B, T]: one for each observation field, `reward`, `continue`, `kl`."""
    states: State
    """The posterior states, [B, T, ...]."""
    frames: dict[str, Tensor]
    """Each image field's reconstruction, laid out as `Image.read` gives it. No gradients."""


class WorldModel(nn.Module):
    """Has the parts that `inputs` calls for and no others, so every parameter gets a gradient."""

    def __init__(self, inputs: Inputs, config: ModelConfig) -> None:
        super().__init__()
        self.inputs = inputs
        self._config = config
        state, depth = config.state_size, config.image_depth

        # Lists, since a field's name may hold characters that a module's may not.
        encoders = [ImageEncoder(image, depth) for image in inputs.images]
        self.image_encoders = nn.ModuleList(encoders)
        self.image_decoders = nn.ModuleList(
            ImageDecoder(image, depth, state) for image in inputs.images
        )
        embedding_size = sum(encoder.size for encoder in encoders)
        if inputs.vectors:
            size = sum(vector.size for vector in inputs.vectors)
            self.vector_encoder = mlp(size, config.vector_width, config.vector_layers)
            self.vector_decoder = head(state, config.vector_width, config.vector_layers, size)
            embedding_size += config.vector_width
        self.dynamics = Dynamics(config, embedding_size, inputs.action_size)
        if inputs.rewards:
            bins = inputs.rewards * config.reward_bins
            self.reward_head = head(state, config.hidden, config.head_layers, bins, scale=0.0)
        if inputs.has_terminal:
            self.continue_head = head(state, config.hidden, config.head_layers, 1)

    def forward(self, batch: Batch) -> Output:
        """Filter a batch [B, T, ...] of rows, as stored, and score the predictions of them."""
        inputs = self.inputs
        shape = batch["is_first"].shape
        pixels = [image.read(batch) for image in inputs.images]
        states, posterior = self.dynamics.observe(
            self._embed(batch, pixels), inputs.encode_actions(batch), batch["is_first"]
        )
        features = states.features()

        terms, frames = {}, {}
        for image, decoder, real in zip(inputs.images, self.image_decoders, pixels, strict=True):
            decoded = decoder(features.flatten(0, 1))
            # One kernel each way, where subtracting and squaring make five copies of the frames.
            error = functional.mse_loss(decoded, real, reduction="none")
            terms[_term(image.name)] = error.sum((1, 2, 3)).view(shape)
            frames[image.name] = decoded.detach()
        if inputs.vectors:
            parts = self.vector_decoder(features).split([item.size for item in inputs.vectors], -1)
            for vector, part in zip(inputs.vectors, parts, strict=True):
                terms[_term(vector.name)] = symlog_loss(part, vector.read(batch))
        if inputs.rewards:
            logits = self.reward_head(features).view(*shape, inputs.rewards, -1)
            terms["reward"] = twohot_loss(logits, batch["reward"].reshape(*shape, -1)).sum(-1)
        if inputs.has_terminal:
            logit = self.continue_head(features).squeeze(-1)
            terms["continue"] = continue_loss(logit, batch["is_terminal"])
        prior = self.dynamics.prior(states.deterministic)
        terms["kl"] = kl_loss(posterior, prior, unimix=self._config.unimix)
        return Output(terms, states, frames)

    def _embed(self, batch: Batch, pixels: list[Tensor]) -> Tensor:
        parts = [
            encoder(real).view(*batch["is_first"].shape, -1)
            for encoder, real in zip(self.image_encoders, pixels, strict=True)
        ]
        if self.inputs.vectors:
            values = torch.cat([vector.encode(batch) for vector in self.inputs.vectors], -1)
            parts.append(self.vector_encoder(values))
        return torch.cat(parts, -1)


def _term(field: str) -> str:
    """An observation's term has the field's name, unless the model's own terms have taken it."""
    return f"observation/{field}" if field in ("reward", "continue", "kl") else field
