"""Every case of `make bench`, and the workloads that it runs on."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.common.bench import Bench
from benchmarks.common.episodes import Episode
from benchmarks.peers.systems import Reverb
from benchmarks.speed import (
    basics,
    cameras,
    cliffs,
    fields,
    imports,
    neighbours,
    replay,
    scale,
    shards,
    trainers,
    viewer,
)


class Case(NamedTuple):
    """`run` gets the bench, and then each workload's name and episodes if it has `workloads`.

    Those are any of "all", "pixels", "frames" and "vectors".
    """

    run: Callable[..., None]
    workloads: tuple[str, ...] = ()


def beside_reverb(run: Callable[..., None]) -> Callable[..., None]:
    def case(bench: Bench, name: str, episodes: list[Episode]) -> None:
        python = bench.reverb_python
        with Reverb(python, episodes, bench.rows) if python else contextlib.nullcontext() as reverb:
            run(bench, name, episodes, reverb)

    return case


CASES = {
    "sampling": Case(beside_reverb(basics.sampling), ("all",)),
    "million": Case(beside_reverb(basics.million), ("pixels",)),
    "writing": Case(beside_reverb(basics.writing), ("pixels",)),
    "crowded": Case(basics.crowded, ("vectors",)),
    "many-episodes": Case(basics.many_episodes, ("vectors",)),
    "short-episodes": Case(basics.short_episodes),
    "priorities": Case(replay.priorities, ("vectors",)),
    "write-back": Case(replay.write_back, ("pixels",)),
    "shards": Case(shards.shards, ("pixels", "vectors")),
    "costs": Case(shards.costs, ("pixels", "vectors")),
    "actors": Case(replay.actors, ("pixels", "vectors")),
    "transitions": Case(trainers.transitions),
    "adding": Case(trainers.adding),
    "stacks": Case(trainers.stacks, ("frames",)),
    "latents": Case(trainers.latents, ("pixels",)),
    "policy": Case(trainers.policy, ("pixels",)),
    "derived": Case(fields.derived, ("pixels",)),
    "deriving": Case(fields.deriving, ("pixels",)),
    "views": Case(fields.views, ("vectors",)),
    "clouds": Case(fields.clouds),
    "cliffs": Case(cliffs.cliffs),
    "imports": Case(imports.imports, ("pixels",)),
    "environments": Case(scale.environments),
    "large": Case(scale.large),
    "cameras": Case(cameras.cameras),
    "viewer": Case(viewer.viewer),
    "problems": Case(viewer.problems),
    "slow-link": Case(viewer.slow_link),
    "neighbours": Case(neighbours.neighbours),
}
