"""The world model's loss on episodes that it never trains on."""

import math

import torch

from replaysvc_client import Dataset, SampleTimeout, Unreachable
from replaysvc_dreamer.config import Config
from replaysvc_dreamer.learner import casting
from replaysvc_dreamer.world_model import WorldModel

_BATCHES = 4


@torch.no_grad()
def validate(data: Dataset, world: WorldModel, config: Config) -> dict[str, float]:
    """The `valid/...` metrics. There are none while the split is empty or the server is silent."""
    # The same draws each time, so that on fixed data only the model moves the figure.
    seed = config.seed_for("validation")
    # A model that trains from stored states is not used to cold starts, and nobody refreshes the
    # states of these rows. So it first runs over the rows before each sequence.
    context = config.length if config.replay.latents else 0
    try:
        arrays = [
            data.sample(
                config.batch_size,
                config.length,
                seed=seed,
                index=index,
                context=context,
                fields=world.inputs.names,
                split="valid",
                valid_fraction=config.replay.valid_fraction,
                limited=False,
                timeout=0,
            )
            for index in range(_BATCHES)
        ]
    except (SampleTimeout, Unreachable):  # with no timeout, a restarting server is not waited for
        return {}
    device = world.dynamics.start.device
    means = []
    # Reports come by the clock too, so they must leave the process's random state alone.
    with torch.random.fork_rng(devices=[]), casting(config, device):
        torch.manual_seed(seed)
        for batch in arrays:
            terms = world({name: torch.as_tensor(a).to(device) for name, a in batch.items()}).terms
            means.append(torch.stack([term[:, context:].float().mean() for term in terms.values()]))
    values = torch.stack(means).mean(0).tolist()
    metrics = {f"valid/loss/{name}": value for name, value in zip(terms, values, strict=True)}
    metrics["valid/loss"] = sum(values)
    # JSON has no NaN, and a bad row that is never trained on is no reason to stop.
    if broken := [name for name, value in metrics.items() if not math.isfinite(value)]:
        print(f"Not finite, and so not logged: {', '.join(broken)}", flush=True)
    return {name: value for name, value in metrics.items() if name not in broken}
