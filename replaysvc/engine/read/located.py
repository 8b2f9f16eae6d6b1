"""Rows whose sources are known and held on to, so that they can be read without the lock."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from replaysvc.engine.state.catalog import Catalog
from replaysvc.engine.state.episodes import Ranges
from replaysvc.engine.state.small_fields import ALL_SET, gather, view_of
from replaysvc.engine.state.sources import PADDING
from replaysvc.storage.row_source import Damaged, RowSource
from replaysvc_core.arrays import Array, Columns, raw_bytes
from replaysvc_core.assemble import Chunk, copy_rows
from replaysvc_core.batches import CHUNK_BITS, CHUNK_MASK, ZEROS
from replaysvc_core.codecs import CODECS, BadChunk, content_of
from replaysvc_core.fields import Field
from replaysvc_core.fields.names import is_outcome
from replaysvc_core.mapping import may_keep_maps
from replaysvc_core.ranges import distinct, groups, heads, spread
from replaysvc_core.strings import objects

_WINDOW_BYTES = 8 << 20
_FILES_AT_ONCE = 256


class LocatedRows:
    """Stretches of sources' rows, which read as one array for each field.

    Make it under the catalog's lock, or in the committer's turn. Reading may raise Damaged.
    """

    def __init__(
        self, catalog: Catalog, index: Array, start: Array, rows: Array, names: Iterable[str]
    ) -> None:
        """`index` has each stretch's source, and `names` the small fields that may be read."""
        sources, small = catalog.sources, catalog.sources.small_fields
        # Small fields are copied by address, so a stretch past its source's end would go unseen.
        if (((start < 0) | (start + rows > sources.rows[index])) & (index != PADDING)).any():
            raise AssertionError("a stretch lies outside its source")
        self._catalog, self._index, self._start, self.rows = catalog, index, start, rows
        self._sources = sources.objects[index]
        with catalog.lock:
            self._fields, wanted = small.fields, set(names)
            self._places = {name: at for at, name in enumerate(small.fields) if name in wanted}
            self._views, self._checked = small.views[index], small.checked[index]
            places = list(self._places.values())
            # Whichever order copies less.
            if len(index) < len(small.views):
                self._layouts = small.layouts.take(index, 2)[:, places]
            else:
                self._layouts = small.layouts[:, places].take(index, 2)

    @classmethod
    def of(cls, catalog: Catalog, ranges: Ranges, names: Iterable[str]) -> LocatedRows:
        return cls(catalog, *catalog.placement.find(ranges)[1:], names)

    def sources(self) -> dict[RowSource, int]:
        """Each source, with the number of rows that come from it."""
        _, examples, which = np.unique(self._index, return_index=True, return_inverse=True)
        return dict(
            zip(
                self._sources[examples],
                np.bincount(which, self.rows).astype(int).tolist(),
                strict=True,
            )
        )

    def verified(self) -> Columns:
        """`small`, for rows that will be stored again under fresh checksums.

        They are checked now, whatever an earlier check found. Flags that are all set are left out.
        """
        for members in groups(self._index):
            self._sources[members[0]].forget_checks(self._start[members], self.rows[members])
        self._checked[:] = False
        self._load()
        needed = (self._layouts[0] != ALL_SET).any(axis=1) | (not len(self.rows))
        self._layouts = self._layouts[:, needed]
        self._places = dict(itertools.compress(self._places.items(), needed))
        return self.small()

    def small(self, length: int = 0) -> Columns:
        """The packed values of the small fields that were named.

        It is quicker if they are sequences of this `length`, and no stretch runs across two.
        """
        if not self._checked.all():
            self._load()
        fields = {name: self._fields[name].stored for name in self._places}
        columns = gather(fields, self._layouts, self._start, self.rows, length)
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
        copies, sources = self.chunk_copies(name)
        keys = copies[:, 0].repeat(copies[:, 2])
        for at in range(0, len(keys), _FILES_AT_ONCE):
            some = keys[at : at + _FILES_AT_ONCE]
            found = {ZEROS: field.kind.packed_zeros(field)[0]} if ZEROS in some else {}
            found |= {key: content_of(chunk) for key, chunk in _chunks(some, sources, name)}
            yield objects([found[key] for key in some.tolist()])

    def large(self, name: str, field: Field) -> Iterator[Array]:
        """A large field's rows, in consecutive arrays."""
        copies, sources = self.chunk_copies(name)
        window = max(1, _WINDOW_BYTES // field.row_bytes)
        if len(copies) > 2 * len(distinct(copies[:, 0])):
            # Episodes are interleaved in the chunks, so every window would decode most of them.
            window = 2**62
        ends = copies[:, 2].cumsum()
        for members in groups((ends - 1) // window):
            yield _decode(copies[members], sources, name, field)

    def chunk_copies(self, name: str) -> tuple[Array, dict[int, RowSource]]:
        """A large field as stretches of single chunks, and the sources by number.

        Each stretch is its chunk's key, its first row there, and its length.
        """
        _, examples, which = np.unique(self._index, return_index=True, return_inverse=True)
        sources = self._sources[examples].tolist()
        about = np.array([(s.number, s.chunk_rows.get(name, 0)) for s in sources], np.int64)
        number, step = about.reshape(-1, 2)[which].T
        absent, start, stop = step == 0, self._start, self._start + self.rows
        step = np.where(absent, 2**40, step)
        low = start // step
        counts = (stop - 1) // step + 1 - low
        chunk, owner = spread(low, counts), np.arange(len(low)).repeat(counts)
        step, absent, origin = step[owner], absent[owner], chunk * step[owner]
        first = np.maximum(start[owner] - origin, 0)
        rows = np.minimum(stop[owner] - origin, step) - first
        keys = np.where(absent, ZEROS, number[owner] << CHUNK_BITS | chunk)
        return np.stack([keys, first * ~absent, rows], 1), {s.number: s for s in sources}

    def _heap(self, name: str, spans: Array, decode: Callable[[memoryview], object]) -> Array:
        """What `decode` makes of each span's bytes, which lie in its own source's heap."""
        stretch = np.arange(len(self.rows)).repeat(self.rows)
        index, stops = self._index[stretch], spans[:, 1]
        # Neighbours mostly have the same value, so only the first of each run is looked up.
        (firsts,) = (heads(index) | heads(stops)).nonzero()
        found = {(0, 0): decode(memoryview(b""))}
        values = []
        for at, (start, stop) in zip(stretch[firsts].tolist(), spans[firsts].tolist(), strict=True):
            if (key := (self._index.item(at) if stop else 0, stop)) not in found:
                found[key] = decode(raw_bytes(self._sources[at].heap(name))[start:stop])
            values.append(found[key])
        return objects(values).repeat(np.diff(firsts, append=len(spans)))

    def _load(self) -> None:
        """Map or decode the sources that have not been, and check the rows that are needed."""
        catalog, (unchecked,), loaded = self._catalog, (~self._checked).nonzero(), []
        places = list(self._places.values())
        try:
            for group in groups(self._index[unchecked]):
                unverified = unchecked[group]
                index, source, view = (
                    c[unverified[0]] for c in (self._index, self._sources, self._views)
                )
                keep = view is not None or may_keep_maps()
                if view is None:
                    view = self._views[unverified] = view_of(source, self._fields)
                    self._layouts[..., unverified] = view.layout[:, places, None]
                checked = source.check_small(self._start[unverified], self.rows[unverified])
                loaded += [(index, source, view, checked)] * keep
        finally:
            with catalog.lock:
                sources, small = catalog.sources, catalog.sources.small_fields
                for index, source, view, checked in loaded:
                    if sources.objects[index] is source and small.fields is self._fields:
                        small.remember(index, view, checked)
        self._checked[:] = True


def _decode(copies: Array, sources: dict[int, RowSource], name: str, field: Field) -> Array:
    """The rows of these stretches of chunks."""
    codec = CODECS[field.codec]
    chunks = {key: Chunk(data, codec) for key, data in _chunks(copies[:, 0], sources, name)}
    out = np.empty(copies[:, 2].sum() * field.row_bytes, np.uint8)
    try:
        copy_rows(out, copies, chunks, field.row_bytes)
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


def without_row_0(name: str, field: Field, flags: Array, is_row_0: Array) -> Array:
    """A field's flags as reads give them: no step led to row 0, so it has no action or reward."""
    return flags & ~is_row_0 if is_outcome(name, field.role) else flags


def small_names(fields: dict[str, Field]) -> list[str]:
    """Those that are gathered. `is_first` follows from the rows' numbers."""
    return [n for n, field in fields.items() if field.storage == "memory" and n != "is_first"]
