"""A checkpoint: seal the journal's rows into segments, write a manifest, and drop the journal."""

import copy
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from replaysvc.engine.read.reader import read_parts
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.placement import Part
from replaysvc.engine.upkeep.cleanup import Cleanup
from replaysvc.engine.upkeep.compaction import Choice, Effort, Piece, choose
from replaysvc.engine.upkeep.encoding import build_meta, capture_mutable, with_statistics
from replaysvc.engine.upkeep.recovery import Recovered
from replaysvc.engine.upkeep.schedule import Schedule
from replaysvc.engine.write.commit import Committer
from replaysvc.sampling.ranges import spread
from replaysvc.storage.files import Files, checked_parts, storage_error
from replaysvc.storage.manifest import Manifest, ValueFileNumbers, publish_manifest, stage_manifest
from replaysvc.storage.segment import Segment, write_segment
from replaysvc.storage.values import ValueFiles, value_file
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.schema import Field
from replaysvc_client.errors import StorageError

log = logging.getLogger("replaysvc")


class OutOfTime(Exception):
    """A stop could not wait for the checkpoint. The journal still has every row."""


@dataclasses.dataclass
class _Draft:
    """What one new segment will hold, copied from the catalog."""

    pieces: list[Piece]
    ids: list[str]
    meta: Columns
    small: Columns


def manifest_of(catalog: Catalog, name: str, uid: str) -> Manifest:
    """A manifest of the catalog as it is now, which names no files yet."""
    table = catalog.table
    live = table.live()
    serials = table.serial[live]
    breaks = np.flatnonzero(np.diff(serials) != 1)
    starts, stops = [*serials[:1], *serials[breaks + 1]], [*serials[breaks] + 1, *serials[-1:] + 1]
    trimmed = live[table.first[live] > 0]
    return Manifest(
        features=catalog.schema.features,
        name=name,
        uid=uid,
        settings=catalog.settings,
        schema=catalog.schema,
        counters=dataclasses.replace(catalog.counters),
        limiter=dataclasses.asdict(catalog.limiter) if catalog.limiter else None,
        sharing=catalog.sharing,
        live=np.array([starts, stops]).T.tolist(),
        trimmed=np.array([table.serial[trimmed], table.first[trimmed]]).T.tolist(),
        running=serials[table.running[live]].tolist(),
        damage=list(catalog.damage),
        size={"steps": catalog.steps, "episodes": len(live)},
    )


class Checkpointer:
    """Runs a dataset's checkpoints, one at a time, and keeps the list of its segments."""

    def __init__(
        self,
        files: Files,
        directory: Path,
        recovered: Recovered,
        values: ValueFiles,
        committer: Committer,
        schedule: Schedule,
        cleanup: Cleanup,
    ) -> None:
        self._files = files
        self._directory = directory
        self._catalog = recovered.catalog
        self._journal = recovered.journal
        self._values = values
        self._committer = committer
        self._schedule = schedule
        self._cleanup = cleanup
        self._generation = recovered.manifest.generation
        self.segments = recovered.segments
        self.largest_bytes = max((segment.nbytes for segment in self.segments), default=0)
        # What the next manifest is to list. A feature is never taken off again.
        self.features = committer.features = recovered.manifest.features

    def run(self, effort: Effort, late: Callable[[], bool], rewrites: int | None = None) -> bool:
        """Checkpoint, and say whether another would find more to do.

        Raises OutOfTime once `late` returns true. `rewrites` is as for `choose`.
        """
        catalog, cleanup, started = self._catalog, self._cleanup, time.perf_counter()
        name = cleanup.manifest.name
        self._values.rotate()
        # The turn keeps the catalog as it is, and samples go on meanwhile.
        with self._committer.exclusive():
            if isinstance(self._committer.fatal_error, StorageError):
                raise self._committer.fatal_error
            choice = choose(catalog, self.segments, effort, cleanup.damaged("segments"), rewrites)
            # Each attempt has its own number, so it never overwrites a failed one's files.
            self._generation += 1
            position, (sizes, busy, next_file) = self._journal.rotate(), self._values.sizes()
            values = ValueFileNumbers(sorted(catalog.references.live), sorted(busy), next_file)
            manifest = dataclasses.replace(
                manifest_of(catalog, name, cleanup.manifest.uid),
                features=self.features | catalog.schema.features,
                generation=self._generation,
                journal=position,
                values=values,
            )
            checkpoint, changes = Checkpoint(catalog, choice, manifest), self._schedule.began()
        cleanup.untidy = True
        try:
            checkpoint.write_segments(self._files, self._directory, late)
            manifest = checkpoint.stage_manifest(self._files, self._directory)
            cleanup.publishing(manifest)
            publish_manifest(self._files, self._directory)
        except OSError as error:
            self._schedule.failed(failure := storage_error(error, f"seal dataset {name!r}"))
            raise copy.copy(failure) from error
        with self._committer.exclusive():
            old, self.segments = self.segments, checkpoint.install(catalog)
            more_to_do = self._finish(manifest, old, sizes.keys() - {*values.held, *busy})
            more_to_do |= choice.unfinished
            self._schedule.finished(manifest, changes, more_to_do)
        seconds = time.perf_counter() - started
        log.debug("%s: wrote %d segments in %.2f s", name, len(choice.new), seconds)
        return more_to_do

    def _finish(self, manifest: Manifest, old: list[Segment], unused_values: set[int]) -> bool:
        """Retire the files that a new manifest leaves out. Says whether the budget erased more."""
        catalog = self._catalog
        retired = [f"segments/{segment.entry.name}" for segment in set(old) - set(self.segments)]
        self.largest_bytes = max((segment.nbytes for segment in self.segments), default=0)
        self._committer.features = manifest.features
        with catalog.lock:
            erased = catalog.erased_rows
            catalog.enforce_budget()
            self._cleanup.published(manifest, [*retired, *map(value_file, unused_values)])
            return catalog.erased_rows != erased


class Checkpoint:
    """One checkpoint in progress.

    Made while the dataset stands still, written while it goes on, and then installed.
    """

    def __init__(self, catalog: Catalog, choice: Choice, manifest: Manifest) -> None:
        self._fields = catalog.schema.fixed
        self._log_names = list(catalog.table.logs)
        self._kept = choice.kept
        self._drafts = [_draft(catalog, pieces) for pieces in choice.new]
        self._tombstones = catalog.tombstones.to_bytes()
        self._state = capture_mutable(catalog)
        self._answers = catalog.answers.to_json()
        self._totals, self._noted = catalog.statistics.totals, list(catalog.statistics.noted)
        self._written: list[Segment] = []
        self._manifest = manifest

    def write_segments(self, files: Files, directory: Path, late: Callable[[], bool]) -> None:
        for draft in self._drafts:
            name = f"{self._manifest.generation:08d}-{secrets.token_hex(8)}"
            parts = [part for piece in draft.pieces for part in piece.parts]
            fields: dict[str, tuple[Field, Iterable[Array]]] = {}
            for key, field in self._fields.items():
                if field.storage == "memory":
                    fields[key] = field, [draft.small[key]]
                elif not field.optional or any(key in part.source.chunk_rows for part in parts):
                    fields[key] = field, _in_time(read_parts(parts, key, field), late)
            rows = int(draft.meta["episode_ends"][-1])
            if late():
                raise OutOfTime
            self._written.append(
                write_segment(
                    files, directory / "segments", name, rows, fields, draft.meta, self._log_names
                )
            )
        if self._written:
            # Protects the segments' names, before a manifest relies on them.
            files.sync_path(directory / "segments")

    def stage_manifest(self, files: Files, directory: Path) -> Manifest:
        """Write the other files that the manifest names, and then the manifest, unpublished."""
        self._totals = self._totals.with_rows(self._noted, self._fields)
        state = with_statistics(self._state, self._totals)
        state.header["answers"] = self._answers
        contents = {"state": checked_parts(state)}
        if len(self._tombstones) > 4:
            contents["erased"] = [self._tombstones]
        names = {key: f"{key}-{self._manifest.generation:08d}.bin" for key in contents}
        for key, parts in contents.items():
            files.write_file(directory / names[key], parts)
        # Protects those files' names, likewise.
        files.sync_path(directory)
        segments = [segment.entry for segment in (*self._kept, *self._written)]
        manifest = dataclasses.replace(
            self._manifest, state=names["state"], erased=names.get("erased"), segments=segments
        )
        stage_manifest(files, directory, manifest)
        return manifest

    def install(self, catalog: Catalog) -> list[Segment]:
        """Point the rows that are still held at their new segments. Returns all segments."""
        table = catalog.table
        with catalog.lock:
            catalog.statistics.settle(self._totals, len(self._noted))
        for draft, segment in zip(self._drafts, self._written, strict=True):
            serials, ends = draft.meta["counts"][:, 0].tolist(), draft.meta["episode_ends"].tolist()
            for piece, episode, serial, end in zip(
                draft.pieces, draft.ids, serials, ends, strict=True
            ):
                slot = table.slots.get(episode)
                if slot is not None and table.serial[slot] == serial:
                    part = Part(piece.first, piece.stop, segment, end - piece.stop)
                    # For each piece, so that no sample waits for all of them.
                    with catalog.lock:
                        catalog.placement.replace(slot, part)
        return [*self._kept, *self._written]


def _draft(catalog: Catalog, pieces: list[Piece]) -> _Draft:
    table = catalog.table
    slots, first, stop = np.array([(p.slot, p.first, p.stop) for p in pieces]).T
    positions = spread(table.base[slots] + first, stop - first)
    return _Draft(
        pieces,
        [table.ids[piece.slot] for piece in pieces],
        build_meta(table, slots, first, stop),
        catalog.small_fields.take(list(catalog.small_fields.columns), positions),
    )


def _in_time(stretches: Iterable[Array], late: Callable[[], bool]) -> Iterator[Array]:
    for rows in stretches:
        if late():
            raise OutOfTime
        yield rows
