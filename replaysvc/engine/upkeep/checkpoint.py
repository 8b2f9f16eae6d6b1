"""A checkpoint: seal the journal's rows into segments, write a manifest, and drop the journal."""

import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from replaysvc.engine.read.reader import read_parts
from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.placement import Part
from replaysvc.engine.upkeep.compaction import Choice, Piece
from replaysvc.engine.upkeep.encoding import build_meta, capture_marks, with_statistics
from replaysvc.sampling.ranges import spread
from replaysvc.storage.files import Files, checked_parts
from replaysvc.storage.journal import Position
from replaysvc.storage.manifest import Manifest, stage_manifest
from replaysvc.storage.segment import Segment, write_segment
from replaysvc_client._core.arrays import Array, Columns
from replaysvc_client._core.schema import Field, is_large


class OutOfTime(Exception):
    """A stop could not wait for the checkpoint. The journal still has every row."""


@dataclasses.dataclass
class _Draft:
    pieces: list[Piece]
    ids: list[str]
    meta: Columns
    small: Columns


def catalog_state(catalog: Catalog) -> Manifest:
    """What a manifest says of the catalog, beyond what its segments say."""
    table = catalog.table
    live = table.live()
    serials = table.serial[live]
    breaks = np.flatnonzero(np.diff(serials) != 1)
    starts, stops = [*serials[:1], *serials[breaks + 1]], [*serials[breaks] + 1, *serials[-1:] + 1]
    trimmed = live[table.first[live] > 0]
    return {
        "settings": dataclasses.asdict(catalog.settings),
        "schema": catalog.schema.to_json(),
        "counters": dataclasses.asdict(catalog.counters),
        "limiter": catalog.limiter and dataclasses.asdict(catalog.limiter),
        "live": np.array([starts, stops]).T.tolist(),
        "trimmed": np.array([table.serial[trimmed], table.first[trimmed]]).T.tolist(),
        "running": serials[table.running[live]].tolist(),
        "damage": list(catalog.damage),
        "size": {"steps": catalog.steps, "episodes": len(live)},
    }


class Checkpoint:
    """Made while the dataset stands still, written while it goes on, and then installed."""

    def __init__(
        self, catalog: Catalog, choice: Choice, identity: Manifest, position: Position
    ) -> None:
        self._fields = catalog.schema.fixed
        self._log_names = list(catalog.table.logs)
        self._kept = choice.kept
        self._drafts = [_draft(catalog, pieces) for pieces in choice.new]
        self._tombstones = catalog.tombstones.to_bytes()
        self._marks = capture_marks(catalog)
        self._totals, self._noted = catalog.statistics.totals, list(catalog.statistics.noted)
        self._written: list[Segment] = []
        self.manifest = (
            identity | {"journal": dataclasses.asdict(position)} | catalog_state(catalog)
        )

    def write_segments(self, files: Files, directory: Path, late: Callable[[], bool]) -> None:
        for draft in self._drafts:
            name = f"{self.manifest['generation']:08d}-{secrets.token_hex(8)}"
            parts = [part for piece in draft.pieces for part in piece.parts]
            fields: dict[str, tuple[Field, Iterable[Array]]] = {}
            for key, field in self._fields.items():
                if not is_large(field):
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

    def stage_manifest(self, files: Files, directory: Path) -> None:
        self._totals = self._totals.with_rows(self._noted, self._fields)
        contents = {"state": checked_parts(with_statistics(self._marks, self._totals))}
        if len(self._tombstones) > 4:
            contents["erased"] = [self._tombstones]
        for key, parts in contents.items():
            name = self.manifest[key] = f"{key}-{self.manifest['generation']:08d}.bin"
            files.write_file(directory / name, parts)
        # Protects those files' names, likewise.
        files.sync_path(directory)
        self.manifest["segments"] = [segment.entry for segment in (*self._kept, *self._written)]
        stage_manifest(files, directory, self.manifest)

    def install(self, catalog: Catalog) -> list[Segment]:
        """Point the rows that are still held at their new segments. Returns all segments."""
        table = catalog.table
        catalog.statistics.settle(self._totals, len(self._noted))
        for draft, segment in zip(self._drafts, self._written, strict=True):
            serials, ends = draft.meta["counts"][:, 0].tolist(), draft.meta["episode_ends"].tolist()
            for piece, episode, serial, end in zip(
                draft.pieces, draft.ids, serials, ends, strict=True
            ):
                slot = table.slots.get(episode)
                if slot is not None and table.serial[slot] == serial:
                    part = Part(piece.first, piece.stop, segment, end - piece.stop)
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
        catalog.arena.take(list(catalog.arena.columns), positions),
    )


def _in_time(stretches: Iterable[Array], late: Callable[[], bool]) -> Iterator[Array]:
    for rows in stretches:
        if late():
            raise OutOfTime
        yield rows
