import types

import torch
from tensordict import TensorDict

from replaysvc_client.r2dreamer import Buffer
from support.shards import part


def test_r2dreamer_follows_chains_on_shards(client, urls):
    config = types.SimpleNamespace(device="cpu", batch_size=32, batch_length=8, max_size=1000)
    buffer = Buffer(config, ",".join(urls), "train")
    for count in range(20):
        flags = {"is_first": count % 5 == 0, "is_last": count % 5 == 4, "is_terminal": False}
        row = {name: torch.full((6, 1), flag) for name, flag in flags.items()}
        row |= {"obs": 100.0 * torch.arange(6)[:, None] + count, "reward": torch.zeros(6, 1)}
        row |= dict.fromkeys(("action", "stoch", "deter"), row["obs"] + 0.5)
        buffer.add_transition(TensorDict(row, [6]))
    assert buffer.count() == 120
    data, index, (stoch, _) = buffer.sample()
    assert (data["obs"].diff(dim=1) == 1).all() and data["is_first"].any(1).all()
    assert (stoch == data["obs"][:, 0] - 0.5).all()
    buffer.update(index, -data["obs"], -data["obs"])
    buffer.close()
    assert [part(client, "train", number).info().episodes for number in range(3)] == [8] * 3
    stored = client.dataset("train").read(index.numpy())
    assert (stored["deter"] == -stored["obs"]).all()
