"""A checkpoint: seal the journal's rows into segments, write a manifest, and drop the journal."""

import copy
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from replaysvc.engine.read.located import LocatedRows
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.upkeep.arrays import OutOfTime, large_rows, segment_arrays
from replaysvc.engine.upkeep.cleanup import Cleanup
from replaysvc.engine.upkeep.compaction import Choice, Compression, Effort, choose
from replaysvc.engine.upkeep.encoding import build_meta, build_state, read_pieces
from replaysvc.engine.upkeep.recovery import Recovered
from replaysvc.engine.upkeep.revision import Fill, Revisions
from replaysvc.engine.upkeep.schedule import Schedule
from replaysvc.engine.write.commit import Committer
from replaysvc.storage.files import Files, checked_parts, storage_error
from replaysvc.storage.manifest import Manifest, ValueFileNumbers, publish_manifest, stage_manifest
from replaysvc.storage.records import limiter_features
from replaysvc.storage.segment import Segment
from replaysvc.storage.segment_writing import write_segment
from replaysvc.storage.values import ValueFiles, value_file
from replaysvc_core.arrays import Array, Columns
from replaysvc_core.errors import StorageError
from replaysvc_core.messages import Message
from replaysvc_core.ranges import heads, tails
from replaysvc_core.sampling.cells import small_names

log = logging.getLogger("replaysvc")


@dataclasses.dataclass
class _Draft:
    """What one new segment will hold."""

    meta: Columns
    rows: LocatedRows


def manifest_of(catalog: Catalog, name: str, uid: str) -> Manifest:
    """A manifest of the catalog as it is now, which names no files yet."""
    table = catalog.table
    live = table.live()
    serials = table.serial[live]
    stretch = serials - np.arange(len(serials))
    starts, stops = serials[heads(stretch)], serials[tails(stretch)] + 1
    trimmed = live[table.first[live] > 0]
    limiter = dataclasses.asdict(catalog.limiter) if catalog.limiter else None
    return Manifest(
        features=catalog.schema.features | limiter_features(limiter),
        name=name,
        uid=uid,
        created=catalog.created,
        tags=table.unsaved_tags() or None,
        settings=catalog.settings,
        schema=catalog.schema,
        counters=dataclasses.replace(catalog.counters),
        limiter=limiter,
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
        self._marks = recovered.marks
        self.segments = recovered.segments
        self.largest_bytes = max((segment.nbytes for segment in self.segments), default=0)
        # What the next manifest is to list. A feature is never taken off again.
        self.features = committer.features = recovered.manifest.features

    def run(
        self,
        effort: Effort,
        late: Callable[[], bool],
        rewrites: int | None = None,
        fill: Fill | None = None,
    ) -> bool:
        """Checkpoint, and say whether another would find more to do.

        Raises OutOfTime once `late` returns true. `rewrites` is as for `choose`. Of a `fill`, it
        stores the values whose rows are in segments that stay.
        """
        catalog, cleanup, started = self._catalog, self._cleanup, time.perf_counter()
        name, free = cleanup.manifest.name, self._files.free(self._directory)
        self._values.rotate()
        # The turn keeps the catalog as it is, and samples go on meanwhile.
        with self._committer.exclusive():
            if isinstance(self._committer.fatal_error, StorageError):
                raise self._committer.fatal_error
            suspect = cleanup.damaged("segments") | (fill.too_large(catalog) if fill else set())
            choice = choose(catalog, self.segments, effort, suspect, free, rewrites)
            # Each attempt has its own number, so it never overwrites a failed one's files.
            self._generation += 1
            position, (sizes, busy, next_file) = self._journal.rotate(), self._values.sizes()
            values = ValueFileNumbers(sorted(catalog.references.live), sorted(busy), next_file)
            marks, new_marks = self._marks.capture(f"marks-{self._generation:08d}.bin")
            manifest = dataclasses.replace(
                manifest_of(catalog, name, cleanup.manifest.uid),
                features=self.features | catalog.schema.features,
                generation=self._generation,
                journal=position,
                values=values,
                marks=marks or None,
            )
            checkpoint = Checkpoint(catalog, choice, manifest, new_marks, fill)
            changes = self._schedule.began()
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
        self._marks.published()
        with catalog.lock:
            erased = catalog.erased_rows
            catalog.enforce_budget()
            self._cleanup.published(manifest, [*retired, *map(value_file, unused_values)])
            return catalog.erased_rows != erased


class Checkpoint:
    """One checkpoint in progress.

    Made while the dataset stands still, written while it goes on, and then installed.
    """

    def __init__(
        self,
        catalog: Catalog,
        choice: Choice,
        manifest: Manifest,
        marks: Message | None,
        fill: Fill | None,
    ) -> None:
        self._fields = catalog.schema.fixed
        small = small_names(self._fields | catalog.schema.set_flags)
        self._log_names = list(catalog.table.logs)
        self._kept, self._revisions = choice.kept, Revisions(catalog, choice.kept, fill)
        self._drafts = [
            _Draft(
                build_meta(catalog.table, pieces),
                LocatedRows.of(catalog, pieces, small),
            )
            for pieces in choice.new
        ]
        self._compression = Compression(catalog, choice.kept)
        self._tombstones = catalog.tombstones.to_bytes()
        self._marks = marks
        self._answers = catalog.answers.to_json()
        self._totals, self._noted = catalog.statistics.totals, list(catalog.statistics.noted)
        self._written: list[Segment] = []
        self._manifest = manifest

    def write_segments(self, files: Files, directory: Path, late: Callable[[], bool]) -> None:
        for draft in self._drafts:
            if late():
                raise OutOfTime
            name = f"{self._manifest.generation:08d}-{secrets.token_hex(8)}"
            rows, meta = draft.rows, draft.meta
            arrays = segment_arrays(
                self._fields, rows, meta, self._values(rows), self._compression, late
            )
            self._written.append(
                write_segment(files, directory / "segments" / name, arrays, meta, self._log_names)
            )
            del arrays
        self._revisions.write(files, self._compression)
        self._kept = [self._revisions.new.get(segment, segment) for segment in self._kept]
        if self._written or self._revisions.new:
            # Protects the segments' names, before a manifest relies on them.
            files.sync_path(directory / "segments")

    def stage_manifest(self, files: Files, directory: Path) -> Manifest:
        """Write the other files that the manifest names, and then the manifest, unpublished."""
        self._totals = self._totals.with_rows(self._noted, self._fields)
        for gained in self._revisions.gained:
            self._totals = self._totals.with_values(*gained)
        contents = {"state": checked_parts(build_state(self._totals, self._answers))}
        if self._marks:
            contents["marks"] = checked_parts(self._marks)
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
        with catalog.lock:
            catalog.statistics.settle(self._totals, len(self._noted))
        self._revisions.install(catalog)
        if self._drafts:
            found = [read_pieces(draft.meta) for draft in self._drafts]
            serials, first, stop, start = map(np.concatenate, zip(*found, strict=True))
            segment = np.arange(len(found)).repeat([len(pieces[0]) for pieces in found])
            order = np.lexsort((first, serials))
            held, ranges = catalog.table.clip(serials[order], first[order], stop[order])
            start = (start - first)[order[held]] + ranges.first
            with catalog.lock:
                indices = catalog.sources.add_used(self._written, segment[order[held]])
                catalog.placement.replace(ranges, indices, start)
        return [*self._kept, *self._written]

    def _values(self, rows: LocatedRows) -> dict[str, Iterable[Array]]:
        """An optional field that is large is left out if no row has it."""
        values: dict[str, Iterable[Array]] = {n: [column] for n, column in rows.verified().items()}
        sources = rows.sources()
        for name, field in self._fields.items():
            is_needed = not (field.optional or field.lacks_shape)
            if field.storage == "chunks" and (
                is_needed or any(name in s.chunk_rows for s in sources)
            ):
                values[name] = large_rows(rows, name, field)
        return values
