"""One budget and one greatest priority for all shards. Whoever writes keeps them so."""

from __future__ import annotations

import numpy as np

from replaysvc_client._shards.dataset import ShardedDataset
from replaysvc_client._shards.seating import Seating
from replaysvc_core.arrays import Array
from replaysvc_core.requests import Measure, Settle
from replaysvc_core.sharing import Load

# The share of its budget by which a dataset may grow before its shards ask to be balanced.
SLACK = 0.01


def balance(dataset: ShardedDataset, seating: Seating) -> None:
    """Erase the oldest rows of all shards until they fit. A shard that is lost counts as empty.

    Erasures name their rows, so clients that do this at the same time erase the same.
    """
    while loads := dataset.each(seating, Measure(), needed=False):
        if rows := _excess_rows(list(loads.values())):
            loads = dataset.each(seating, Measure(rows), needed=False)
        taken = _oldest(loads)
        requests = _settlements(loads, taken, len(seating.shards))
        dataset.each(seating, requests.__getitem__, numbers=requests, needed=False)
        freed = np.sum([erasures[1:].sum(1) for erasures in taken.values()], 0)
        if not any(e.size for e in taken.values()) or (freed >= _excess([*loads.values()])).all():
            return


def _sizes(loads: list[Load]) -> tuple[Array, Array]:
    """The steps and bytes held, and their budgets."""
    held = np.array([(load.steps, load.stored_bytes) for load in loads]).reshape(-1, 2).sum(0)
    return held, np.array([(load.max_steps, load.max_bytes) for load in loads] or [(0, 0)])[0]


def _excess(loads: list[Load]) -> Array:
    held, budgets = _sizes(loads)
    return np.asarray(np.maximum(held - budgets, 0) * (budgets > 0))


def _excess_rows(loads: list[Load]) -> int:
    (steps, nbytes), stored = _excess(loads).tolist(), _sizes(loads)[0].item(1)
    return int(max(steps, -(-nbytes * sum(load.rows for load in loads) // max(1, stored))))


def _oldest(loads: dict[int, Load]) -> dict[int, Array]:
    """Each shard's share of the oldest erasures that are needed."""
    listing = [load for load in loads.values() if len(load.times)]
    excess = _excess(list(loads.values()))
    if not (listing and excess.any()):
        return {number: load.erasures[:, :0] for number, load in loads.items()}
    times = np.concatenate([load.times for load in loads.values()])
    freed = np.concatenate([load.erasures[1:] for load in loads.values()], 1)
    # A shard may have more rows than it has listed, which are older than others' later ones.
    horizon = min(load.times[-1] for load in listing)
    order = times.argsort(kind="stable")[: np.count_nonzero(times <= horizon)]
    enough = (freed[:, order].cumsum(1) >= excess[:, None]).all(0)
    owners = np.repeat(list(loads), [len(load.times) for load in loads.values()])
    owners = owners[order[: np.count_nonzero(~enough) + 1]]
    return {n: load.erasures[:, : np.count_nonzero(owners == n)] for n, load in loads.items()}


def _settlements(loads: dict[int, Load], taken: dict[int, Array], count: int) -> dict[int, Settle]:
    """For the shards that must be told anything."""
    kept = {n: (load.steps, load.stored_bytes) - taken[n][1:].sum(1) for n, load in loads.items()}
    budgets = _sizes(list(loads.values()))[1]
    room = np.maximum(budgets * (1 + SLACK) - sum(kept.values()), 0) // count
    is_due = any(load.is_due or taken[number].size for number, load in loads.items())
    requests = {}
    for number, load in loads.items():
        elsewhere = max((other.greatest for n, other in loads.items() if n != number), default=0.0)
        if is_due or elsewhere != load.elsewhere:
            steps, nbytes = (int(size) for size in np.clip(kept[number] + room, 0, 2**62))
            requests[number] = Settle(taken[number][0], elsewhere, (steps, nbytes))
    return requests
