"""Each adapter with a ledger beside it. These are imported inside the trainer's own environment."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .ledger import Ledger


def r2dreamer() -> type:
    from replaysvc_client.r2dreamer import Buffer

    ledger = Ledger("image")

    class Checked(Buffer):
        def __init__(self, config: Any) -> None:
            super().__init__(config, name="run", resume=True)

        def add_transition(self, data: Any) -> None:
            for env, row in enumerate(data):
                ledger.add(env, row)
            super().add_transition(data)

        def sample(self) -> Any:
            data, index, (stoch, deter) = drawn = super().sample()
            for number, window in enumerate(data):
                latents = {"stoch": [stoch[number]], "deter": [deter[number]]}
                before = self._before(int(index[number, 0]))
                offsets = dict.fromkeys(("action", *latents), -1)
                ledger.check(dict(window.items()) | latents, offsets, {-1: before})
            return drawn

        def update(self, index: Any, stoch: Any, deter: Any) -> None:
            ledger.write_back("stoch", index.numpy(), stoch.float())
            ledger.write_back("deter", index.numpy(), deter.float())
            super().update(index, stoch, deter)

        def _before(self, step: int) -> int:
            if step % 2**32:
                return step - 1
            episodes = {episode.id: episode for episode in self._connection.data.episodes()}
            (previous,) = (episodes[e.follows] for e in episodes.values() if e.step_id == step)
            return previous.step_id + previous.rows - 1

    return Checked


def dreamerv3() -> type:
    from replaysvc_client.dreamerv3 import Replay

    ledger = Ledger("act_cont")

    def ids(stepid: Any) -> Any:
        return np.array(stepid[..., :8]).view("<i8")[..., 0]

    class Checked(Replay):
        def add(self, step: Any, worker: int = 0) -> None:
            ledger.add(worker, step)
            super().add(step, worker)

        def sample(self, batch: int, mode: str = "train") -> Any:
            drawn = super().sample(batch, mode)
            for number, steps in enumerate(ids(drawn["stepid"]).tolist()):
                window = {name: array[number] for name, array in drawn.items() if name != "stepid"}
                forced, *window["is_first"] = window["is_first"]
                assert forced
                ledger.check(window, {"is_first": 1}, dict(enumerate(steps)))
            return drawn

        def update(self, data: Any) -> None:
            for name in data.keys() - {"stepid"}:
                ledger.write_back(name, ids(data["stepid"]), data[name])
            super().update(data)

    return Checked


def tdmpc2() -> type:
    from replaysvc_client.tdmpc2 import Buffer

    ledger, episodes = Ledger("obs"), itertools.count()

    class Checked(Buffer):
        def __init__(self, cfg: Any) -> None:
            super().__init__(cfg, name="run", resume=True)

        def add(self, td: Any) -> int:
            episode = next(episodes)
            for row in td:
                ledger.add(episode, row)
            return super().add(td)

        def sample(self) -> Any:
            obs, action, reward, terminated, _ = drawn = super().sample()
            later = {"action": action, "reward": reward[..., 0], "terminated": terminated[..., 0]}
            for number in range(obs.shape[1]):
                window = {name: cells[:, number] for name, cells in (later | {"obs": obs}).items()}
                ledger.check(window, dict.fromkeys(later, 1))
            return drawn

    return Checked


def dreamerv3_torch(tools: Any) -> None:
    from replaysvc_client.dreamerv3_torch import install

    install(tools)
    ledger, add_to_cache, from_generator = Ledger("image"), tools.add_to_cache, tools.from_generator

    def add(cache: Any, id: str, transition: dict[str, Any]) -> None:
        ledger.add(id, {name: tools.convert(value) for name, value in transition.items()})
        add_to_cache(cache, id, transition)

    def batches(generator: Any, batch_size: int) -> Iterator[Any]:
        for batch in from_generator(generator, batch_size):
            for number, firsts in enumerate(batch["is_first"]):
                assert firsts[0]
                for start, stop in itertools.pairwise([*np.flatnonzero(firsts), len(firsts)]):
                    # A join is at an episode's row 0, whereas position 0 is only marked as one.
                    window = {name: array[number, start:stop] for name, array in batch.items()}
                    window["is_first"] = window["is_first"][int(start == 0) :]
                    ledger.check(window, {"is_first": int(start == 0)})
            yield batch

    tools.add_to_cache, tools.from_generator = add, batches
