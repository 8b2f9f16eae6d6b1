"""Rows whose sources are known and held on to, so that they can be read without the lock."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import EpisodeTable
from replaysvc.engine.state.small_fields import ALL_SET, view_of
from replaysvc.storage.row_source import Damaged, RowSource
from replaysvc_core.arrays import Array, Columns, raw_bytes
from replaysvc_core.assemble import NO_TABLES, Chunk, copy_rows
from replaysvc_core.batches import CHUNK_BITS, CHUNK_MASK
from replaysvc_core.codecs import CODECS, BadChunk, content_of
from replaysvc_core.fields import Field
from replaysvc_core.kernel import KERNEL
from replaysvc_core.kernel.layouts import ZEROS, Layouts
from replaysvc_core.mapping import may_keep_maps
from replaysvc_core.ranges import distinct, groups, heads, spread
from replaysvc_core.sampling.cells import PADDING, Stretches, small_names
from replaysvc_core.sampling.episodes import Ranges
from replaysvc_core.schema import Schema
from replaysvc_core.strings import objects

_WINDOW_BYTES = 8 << 20
_FILES_AT_ONCE = 256
_ANY_ROWS = 2**62


class LocatedRows:
    """Stretches of sources' rows, which read as one array for each field.

    Make it under the catalog's lock, or in the committer's turn. Reading may raise Damaged.
    """

    def __init__(
        self, catalog: Catalog, index: Array, start: Array, rows: Array, names: Iterable[str]
    ) -> None:
        """`index` has each stretch's source, and `names` the small fields that may be read."""
        sources, small = catalog.sources, catalog.sources.small_fields
        self._catalog, self._start, self.rows = catalog, start, rows
        self._schema = catalog.schema
        # The indices of the sources that are used, and each stretch's place among those.
        is_used = np.zeros(len(sources.rows), bool)
        is_used[index] = True
        (self._used,), self._which = is_used.nonzero(), (is_used.cumsum() - 1)[index]
        self._sources = sources.objects[self._used]
        self._limits = np.where(self._used == PADDING, _ANY_ROWS, sources.rows[self._used])
        with catalog.lock:
            self._fields, wanted = small.fields, set(names)
            self._places = {name: at for at, name in enumerate(small.fields) if name in wanted}
            self._views, self._checked = small.views[self._used], small.checked[self._used]
            self._layouts = small.layouts.take(self._used, 2).take([*self._places.values()], 1)

    @classmethod
    def of(cls, catalog: Catalog, ranges: Ranges, names: Iterable[str]) -> LocatedRows:
        return cls(catalog, *catalog.placement.find(ranges)[1:], names)

    def sources(self) -> dict[RowSource, int]:
        """Each source, with the number of rows that come from it."""
        counts = np.bincount(self._which, self.rows).astype(int).tolist()
        return dict(zip(self._sources, counts, strict=True))

    @functools.cached_property
    def by_number(self) -> dict[int, RowSource]:
        return {source.number: source for source in self._sources}

    def verified(self) -> Columns:
        """`small`, for rows that will be stored again under fresh checksums.

        They are checked now, whatever an earlier check found. Flags that are all set are left out.
        """
        for source, members in zip(self._sources, groups(self._which), strict=True):
            source.forget_checks(self._start[members], self.rows[members])
        self._checked[:] = False
        self._load()
        needed = (self._layouts[0] != ALL_SET).any(axis=1) | (not len(self.rows))
        self._layouts = self._layouts[:, needed]
        self._places = dict(itertools.compress(self._places.items(), needed))
        return self.small()

    def small(self) -> Columns:
        """The packed values of the small fields that were named."""
        if not self._checked.all():
            self._load()
        total, fields = int(self.rows.sum()), {n: self._fields[n].stored for n in self._places}
        columns = {name: np.empty((total, *f.shape), f.dtype) for name, f in fields.items()}
        layouts = Layouts(self._layouts, self._limits)
        KERNEL.gather(layouts, self._which, self._start, self.rows, [*columns.values()])
        for name, column in columns.items():
            if not (field := self._fields[name]).kind.is_plain:
                columns[name] = field.kind.gather(
                    field, column, functools.partial(self._heap, name)
                )
        return columns

    def values(self, name: str, field: Field, small: Columns, *, packed: bool) -> Array:
        """All rows of one field that is not mutable. `small` is what that method gave."""
        if field.storage == "memory":
            return small[name] if packed else field.kind.unpack(field, small[name])
        if packed:
            return np.concatenate([objects([]), *self.files(name, field)])
        column, filled = np.empty((self.rows.sum(), *field.shape), field.dtype), 0
        for rows in self.large(name, field):
            column[filled : filled + len(rows)] = rows
            filled += len(rows)
        return column

    def files(self, name: str, field: Field) -> Iterator[Array]:
        """The files of a field whose codec keeps them, in consecutive arrays."""
        copies, sources = self.chunk_copies(name), self.by_number
        # A clip that lay in two of the arrays would be stored twice.
        step = len(copies) + 1 if CODECS[field.codec].has_clips else _FILES_AT_ONCE
        for at in range(0, len(copies), step):
            keys = copies[at : at + step, 0]
            found = {ZEROS: field.kind.packed_zeros(field)[0]} if ZEROS in keys else {}
            found |= {key: bytes(content_of(chunk)) for key, chunk in _chunks(keys, sources, name)}
            yield field.kind.from_files(found, copies[at : at + step])

    def large(self, name: str, field: Field) -> Iterator[Array]:
        """A large field's rows, in consecutive arrays."""
        copies, sources = self.chunk_copies(name), self.by_number
        window = max(1, _WINDOW_BYTES // field.row_bytes)
        if len(copies) > 2 * len(distinct(copies[:, 0])):
            # Episodes are interleaved in the chunks, so every window would decode most of them.
            window = 2**62
        ends = copies[:, 2].cumsum()
        for members in groups((ends - 1) // window):
            yield _decode(copies[members], sources, name, field)

    def chunk_copies(self, name: str) -> Array:
        """A large field as stretches of single chunks: key, first row there, and length."""
        about = np.array([(s.number, s.chunk_rows.get(name, 0)) for s in self._sources], np.int64)
        number, step = about.reshape(-1, 2)[self._which].T
        absent, start, stop = step == 0, self._start, self._start + self.rows
        step = np.where(absent, 2**40, step)
        low = start // step
        counts = (stop - 1) // step + 1 - low
        chunk, owner = spread(low, counts), np.arange(len(low)).repeat(counts)
        step, absent, origin = step[owner], absent[owner], chunk * step[owner]
        first = np.maximum(start[owner] - origin, 0)
        rows = np.minimum(stop[owner] - origin, step) - first
        keys = np.where(absent, ZEROS, number[owner] << CHUNK_BITS | chunk)
        copies = np.stack([keys, first * ~absent, rows], 1)
        has_clips = CODECS[self._schema.fields[name].codec].has_clips
        return self._in_clips(name, copies, owner) if has_clips and len(copies) else copies

    def _in_clips(self, name: str, copies: Array, stretch: Array) -> Array:
        """Copies of single rows, as stretches of the clips that hold them."""
        keys, first = copies[:, 0], copies[:, 1]
        for members in groups(self._which[stretch]):
            source = self._sources[self._which[stretch[members[0]]]]
            if name in source.chunk_rows:
                rows = keys[members] & CHUNK_MASK
                first[members] = rows - source.clip_starts(name)[rows]
        keys -= first
        (firsts,) = (heads(keys) | heads(stretch)).nonzero()
        return np.column_stack([copies[firsts, :2], np.add.reduceat(copies[:, 2], firsts)])

    def _heap(self, name: str, spans: Array, decode: Callable[[memoryview], object]) -> Array:
        """What `decode` makes of each span's bytes, which lie in its own source's heap."""
        index, stops = self._which.repeat(self.rows), spans[:, 1]
        # Neighbours mostly have the same value, so only the first of each run is looked up.
        (firsts,) = (heads(index) | heads(stops)).nonzero()
        found = {(0, 0): decode(memoryview(b""))}
        values = []
        for at, (start, stop) in zip(index[firsts].tolist(), spans[firsts].tolist(), strict=True):
            if (key := (at if stop else 0, stop)) not in found:
                found[key] = decode(raw_bytes(self._sources[at].heap(name))[start:stop])
            values.append(found[key])
        return objects(values).repeat(np.diff(firsts, append=len(spans)))

    def _load(self) -> None:
        """Map or decode the sources that have not been, and check the rows that are needed."""
        catalog, (unchecked,), loaded = self._catalog, (~self._checked[self._which]).nonzero(), []
        places = list(self._places.values())
        try:
            for group in groups(self._which[unchecked]):
                unverified = unchecked[group]
                at = self._which[unverified[0]]
                source, view = self._sources[at], self._views[at]
                keep = view is not None or may_keep_maps()
                if view is None:
                    view = self._views[at] = view_of(source, self._fields)
                    self._layouts[..., at] = view.layout[:, places]
                checked = source.check_small(self._start[unverified], self.rows[unverified])
                loaded += [(self._used[at], source, view, checked)] * keep
        finally:
            with catalog.lock:
                sources, small = catalog.sources, catalog.sources.small_fields
                for index, source, view, checked in loaded:
                    if sources.objects[index] is source and small.fields is self._fields:
                        small.remember(index, view, checked)
        self._checked[:] = True


class StoredRows(NamedTuple):
    """A catalog as the `Rows` of a batch's cells."""

    catalog: Catalog

    @property
    def table(self) -> EpisodeTable:
        return self.catalog.table

    @property
    def schema(self) -> Schema:
        return self.catalog.schema

    def find(self, ranges: Ranges) -> Stretches:
        return self.catalog.placement.find(ranges)

    def locate(
        self, source: Array, start: Array, rows: Array, fields: dict[str, Field]
    ) -> LocatedRows:
        return LocatedRows(self.catalog, source, start, rows, small_names(fields))


def _decode(copies: Array, sources: dict[int, RowSource], name: str, field: Field) -> Array:
    """The rows of these stretches of chunks."""
    codec = CODECS[field.codec]
    chunks = {key: Chunk(data, codec) for key, data in _chunks(copies[:, 0], sources, name)}
    out = np.empty(copies[:, 2].sum() * field.row_bytes, np.uint8)
    try:
        copy_rows(chunks, NO_TABLES, field.row_bytes, copies, out)
    except BadChunk as error:
        assert error.key is not None
        raise Damaged(sources[error.key >> CHUNK_BITS], f"field {name!r}: {error}") from None
    return out.view(field.dtype).reshape(-1, *field.shape)


def _chunks(
    keys: Array, sources: dict[int, RowSource], name: str
) -> Iterator[tuple[int, memoryview]]:
    """Each of these chunks once, with its key."""
    wanted = distinct(keys[keys != ZEROS]).tolist()
    for number, group in itertools.groupby(wanted, lambda key: key >> CHUNK_BITS):
        of_source = list(group)
        chunks = sources[number].chunks(name, [key & CHUNK_MASK for key in of_source])
        yield from zip(of_source, chunks, strict=True)
