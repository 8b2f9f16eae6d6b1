"""n-step transitions with stacked frames, for agents such as DQN, SAC and DrQ."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.checks import brief, check_count, check_field_list, check_number
from replaysvc_client._core.update import NO_STEP
from replaysvc_client._dataset import Source
from replaysvc_client.errors import InvalidInput, SchemaError

__all__ = ["stream_transitions"]

_OWN_OPTIONS = ("mode", "context", "fields", "ids", "online", "priority_anchor")


def stream_transitions(
    data: Source,
    batch_size: int,
    *,
    obs: str | Iterable[str] = "obs",
    action: str | Iterable[str] = "action",
    n_step: int = 1,
    gamma: float = 0.99,
    stack: int = 1,
    use_discount: bool = True,
    **options: Any,
) -> Generator[dict[str, Any], None, None]:
    """Endless batches of `obs`, `action`, `return`, `discount` and `next_obs`, each `[B, ...]`.

    The target of a value is `return + discount * value(next_obs)`. Near an episode's end a
    transition has fewer than `n_step` steps, and `discount` is 0 only after a terminal row.
    `obs` and `action` name fields; a list of names gives a dict. With `stack` above 1,
    observations are `[B, stack, ...]`, oldest first, and an episode's first one fills in for those
    before it. A `discount` field multiplies `gamma`, unless `use_discount` is false.

    `options` are those of `Dataset.stream`. Steps are drawn uniformly unless `select`
    says otherwise, and `sample/step_id` is the id of the row that `obs` ends with.
    """
    n_step, stack = check_count(n_step, "n_step", 1), check_count(stack, "stack", 1)
    gamma = check_number(gamma, "gamma", 0, 1)
    for key in options.keys() & _OWN_OPTIONS:
        raise InvalidInput(f"transitions set their own windows, so they take no {key}")
    obs, action = (name if isinstance(name, str) else list(name) for name in (obs, action))
    names = [*(check_field_list(obs) or ()), *(check_field_list(action) or ()), "reward"]
    weighted = options.get("select") is not None
    if not weighted:
        data.stream(batch_size, 1, **options).close()
        # The default law favours the steps of short episodes a little. This one does not.
        options |= {"select": "priority", "priority_exponent": 0}
    # Checks the options now, rather than at the first batch.
    window: dict[str, Any] = {"mode": "pad", "context": stack - 1, "ids": True, **options}
    data.stream(batch_size, n_step + 1, **window).close()

    def batches() -> Generator[dict[str, Any], None, None]:
        # Whether the dataset has flags and discounts shows only once it has data.
        waiting = {key: value for key, value in options.items() if key in ("timeout", "min_steps")}
        used = {"is_terminal", "discount"} if use_discount else {"is_terminal"}
        first, *others = (used & known for known in data._settled_fields(waiting))
        for name in {name for other in others for name in first ^ other}:
            advice = "pass use_discount=False" if name == "discount" else "declare it as optional"
            raise SchemaError(f"only some of the datasets have the field {name!r}: {advice}")
        fields = names + sorted(first)
        with data.stream(batch_size, n_step + 1, fields=fields, **window) as stream:
            for batch in stream:
                if not weighted:
                    del batch["sample/weight"]
                yield _transitions(batch, obs, action, gamma, stack)

    return batches()


def _transitions(
    batch: Columns, obs: str | Iterable[str], action: str | Iterable[str], gamma: float, stack: int
) -> dict[str, Any]:
    """From windows whose row `stack - 1` has the observation that was acted on."""
    size, after = len(batch["is_first"]), np.s_[:, stack:]
    real = batch["sample/step_id"] != NO_STEP
    factors = gamma * _per_row(batch, "discount", 1)[after]
    factors[_per_row(batch, "is_terminal", 0)[after] != 0] = 0
    factors = np.where(real[after], factors, 1).cumprod(axis=1)
    rewards = _per_row(batch, "reward", 0)[after]
    total = rewards[:, 0] + (rewards[:, 1:] * factors[:, :-1]).sum(axis=1)
    sequences, earliest = np.arange(size)[:, None], real.argmax(axis=1)[:, None]

    def frames(steps: Array) -> Any:
        rows = np.maximum(earliest, steps[:, None] + np.arange(stack))
        return _pick(batch, obs, (sequences, rows) if stack > 1 else (sequences[:, 0], rows[:, 0]))

    kept = {key: batch[key] for key in ("sample/weight", "sample/source") if key in batch}
    return {
        "obs": frames(np.zeros(size, np.int64)),
        "action": _pick(batch, action, (sequences[:, 0], stack)),
        "return": total.astype(np.float32),
        "discount": factors[:, -1].astype(np.float32),
        "next_obs": frames(real[after].sum(axis=1)),
        "sample/step_id": batch["sample/step_id"][:, stack - 1].copy(),
    } | kept


def _pick(batch: Columns, names: str | Iterable[str], where: tuple[Any, ...]) -> Any:
    return batch[names][where] if isinstance(names, str) else {n: batch[n][where] for n in names}


def _per_row(batch: Columns, name: str, default: float) -> Array:
    shape = batch["is_first"].shape
    column = batch.get(name, np.full(shape, default))
    if column.size != shape[0] * shape[1]:
        raise SchemaError(
            f"transitions need one number a row in field {name!r}, not {brief(column.shape[2:])}"
        )
    return column.reshape(shape).astype(np.float64)
