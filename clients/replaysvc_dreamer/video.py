"""Videos, as GIFs: of an episode, and of what the world model predicts with its eyes closed."""

import io

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from replaysvc_dreamer.dynamics import State
from replaysvc_dreamer.inputs import Batch
from replaysvc_dreamer.world_model import WorldModel

_CONTEXT_ROWS = 5
_MILLISECONDS_A_FRAME = 60


@torch.no_grad()
def open_loop(world: WorldModel, batch: Batch) -> Tensor:
    """Frames [T, height, width, 3] with a column for each sequence.

    Each image field has three rows: real, predicted and their difference. The model sees the
    first five frames, and after those only the actions.
    """
    inputs, dynamics = world.inputs, world.dynamics
    embedding, pixels = world.encoder(batch)
    actions = inputs.encode_actions(batch)
    seen = np.s_[:, :_CONTEXT_ROWS]
    states, _ = dynamics.observe(embedding[seen], actions[seen], batch["is_first"][seen])
    features = list(states.features().unbind(1))
    state = State(*(part[:, -1] for part in states))
    for action in actions.unbind(1)[_CONTEXT_ROWS:]:
        state = dynamics.imagine(state, action)
        features.append(state.features())

    strips = []
    for image, decoder, real in zip(inputs.images, world.image_decoders, pixels, strict=True):
        predicted = decoder(torch.stack(features, 1).flatten(0, 1))
        shown = image.show(torch.cat([real, predicted, (predicted - real) / 2], 2))
        shown = shown.reshape(*batch["is_first"].shape, *shown.shape[1:])
        # Past the end of its episode, a sequence goes black.
        shown = shown * batch["sample/mask"].cpu()[..., None, None, None]
        strips.append(torch.cat(shown.unbind(), 2))
    width = max(strip.shape[2] for strip in strips)
    padded = [torch.nn.functional.pad(strip, (0, 0, 0, width - strip.shape[2])) for strip in strips]
    return torch.cat(padded, 1)


def encode_gif(frames: Tensor) -> bytes:
    """`frames` are uint8 [T, height, width, 3]."""
    first, *rest = (
        PIL.Image.fromarray(frame).quantize(method=PIL.Image.Quantize.FASTOCTREE)
        for frame in frames.contiguous().numpy()
    )
    file = io.BytesIO()
    first.save(
        file, "GIF", save_all=True, append_images=rest, duration=_MILLISECONDS_A_FRAME, loop=0
    )
    return file.getvalue()
