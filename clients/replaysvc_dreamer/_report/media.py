"""Pictures and videos of a run: open-loop predictions, reconstructions and learning curves."""

import io
from collections.abc import Mapping, Sequence
from typing import BinaryIO

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from matplotlib.figure import Figure
from torch import Tensor

from replaysvc_dreamer._model.inputs import Batch, Image
from replaysvc_dreamer._model.rssm import State
from replaysvc_dreamer._model.world_model import WorldModel

_CONTEXT_ROWS = 5
_MILLISECONDS_A_FRAME = 60
_SEQUENCES = 3
_COLUMNS = 8
_FRAME_SIDE = 128
_CAPTION_HEIGHT = 18
_RETURNS = {"train/return": "training", "eval/return": "evaluation"}
_SIGNED = ("loss/actor", "loss/critic", "loss/replay_critic")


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


def comparison(
    images: Sequence[Image], batch: Batch, frames: Mapping[str, Tensor]
) -> PIL.Image.Image:
    """For each image field and a few sequences, a strip of real frames above their decodings."""
    batch_size, length = batch["is_first"].shape
    times = torch.linspace(0, length - 1, min(length, _COLUMNS)).round().long().tolist()
    strips = []
    for image in images:
        real, decoded = image.read(batch), frames[image.name]
        for sequence in range(min(batch_size, _SEQUENCES)):
            rows = [sequence * length + time for time in times]
            strips.append((image.name, _strip(image, real[rows], decoded[rows])))

    width = max(strip.width for _, strip in strips)
    height = sum(_CAPTION_HEIGHT + strip.height for _, strip in strips)
    page = PIL.Image.new("RGB", (width, height), "white")
    top = 0
    for name, strip in strips:
        # The built-in font lacks most scripts, and an escape says more than an empty box.
        caption = f"{name!a}: real above, reconstructed below"
        PIL.ImageDraw.Draw(page).text((2, top + 4), caption, fill="black")
        page.paste(strip, (0, top + _CAPTION_HEIGHT))
        top += _CAPTION_HEIGHT + strip.height
    return page


def _strip(image: Image, real: Tensor, decoded: Tensor) -> PIL.Image.Image:
    pixels = image.show(torch.cat([real, decoded], 2))
    strip = PIL.Image.fromarray(pixels.transpose(0, 1).flatten(1, 2).contiguous().numpy())
    zoom = max(1, _FRAME_SIDE // max(image.height, image.width))
    return strip.resize((strip.width * zoom, strip.height * zoom), PIL.Image.Resampling.NEAREST)


def draw_curves(lines: Sequence[Mapping[str, float]], title: str, file: BinaryIO) -> None:
    """Write a PNG of the returns, if there are any, and of the world model's losses."""
    names = sorted({name for line in lines for name in line})
    returns = {name: label for name, label in _RETURNS.items() if name in names}
    losses = {
        name: name.removeprefix("loss/")
        for name in names
        if name.startswith("loss/") and name not in _SIGNED
    }
    if "valid/loss" in names:
        losses["valid/loss"] = "validation, all terms"
    panels = [("steps", "return", returns)] if returns else []
    panels.append(("update", "loss", losses))

    figure = Figure(figsize=(5.5 * len(panels), 3.6), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for number, (x, y, series) in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), number)
        for name, label in series.items():
            points = sorted((line[x], line[name]) for line in lines if name in line)
            # The built-in font lacks most scripts, and an escape says more than an empty box.
            label = ascii(label)[1:-1].replace("$", r"\$")
            marker = "o" if name == "eval/return" or len(points) == 1 else ""
            axes.plot(*zip(*points, strict=True), marker=marker, label=label)
        axes.set(xlabel="environment steps" if x == "steps" else "updates", ylabel=y)
        axes.set_yscale("log" if y == "loss" else "linear")
        axes.grid(alpha=0.3)
        if series:
            axes.legend(fontsize="small")
    figure.savefig(file, format="png", dpi=90)
