"""Stores imported episodes: picks and renames their fields, and sends no episode twice."""

import contextlib
import dataclasses
import glob
import hashlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from replaysvc.formats.alignment import as_flags
from replaysvc.formats.columns import is_measurement, rows_in
from replaysvc.formats.episode import PART_BYTES, Episode, Naming
from replaysvc.formats.job import Job, Options, Stop, Unreadable, Way, blame, matches
from replaysvc_client import Client, Conflict, Field
from replaysvc_client._dataset import channel_of
from replaysvc_core import uploader
from replaysvc_core.arrays import DTYPES, raw_bytes
from replaysvc_core.checks import brief, check_field_name
from replaysvc_core.codecs import DEFAULT_CODEC
from replaysvc_core.errors import InvalidInput, NotFound
from replaysvc_core.fields import field_to_json
from replaysvc_core.fields.field import BFLOAT16
from replaysvc_core.fields.jpeg import JPEG
from replaysvc_core.fields.names import FLAGS, SET, SIZE, guess_role, is_reward
from replaysvc_core.fields.video import VIDEO
from replaysvc_core.pictures import HAS_JPEG, is_picture
from replaysvc_core.requests import Configure, DeleteEpisode, GetProgress, schema_or_empty
from replaysvc_core.schema import Schema, Table, narrowed
from replaysvc_core.strings import TEXT
from replaysvc_core.upload import Link, table_from_columns

# Ids are made from this much of an episode. Another value would make every rerun store all again.
_DIGEST_BYTES = 8 << 20
# An id takes 256 bytes, and a suffix needs some of them.
_NAME_BYTES = 200
# A smaller grid is more likely a board than a picture.
_MIN_SIDE = 16
LOSSLESS = "lossless"


def select(episodes: Iterable[Episode], job: Job) -> Iterator[Episode]:
    for number, episode in enumerate(episodes):
        if not number:
            _check_names(episode, job.options)
        with job.skipping(episode.origin):
            yield _select(episode, job)


def _check_names(episode: Episode, options: Options) -> None:
    """A mistyped name stops the import before anything is stored."""
    names = [name for name in episode.columns if not name.startswith((SET, SIZE))]
    unknown = [("--rename", name) for name in options.rename if name not in names]
    unknown += [("--fields", p) for p in options.fields if not any(matches(n, p) for n in names)]
    for flag, name in unknown:
        # These may turn up in a later episode.
        if name != "logprob" and guess_role(name) != "log":
            raise Stop(
                f"{flag} names {brief(name)}, which is not among the fields of {episode.origin}: "
                + ", ".join(names)
            )


def _select(episode: Episode, job: Job) -> Episode:
    options = job.options
    selected = dataclasses.replace(episode, columns={}, specs={}, former={}, present={}, sizes={})
    spare = []
    for name, column in episode.columns.items():
        if name.startswith((SET, SIZE)):
            continue
        spec = episode.specs.get(name, {})
        always = (
            name in FLAGS
            or (is_reward(name) and name not in episode.spare)
            or episode.role_of(name) == "action"
        )
        if not (always or options.picks(name, spare=name in episode.spare)):
            if name in episode.spare and options.fields == ("*",):
                spare.append(name)
            continue
        if column.dtype.hasobject:
            raise Unreadable(
                episode.origin,
                f"field {brief(name)} holds pickled or other objects, which are never loaded; "
                "name the other fields with --fields",
                ways=[
                    Way({"--fields": _without_objects(episode, options)}, "you can do without it")
                ],
            )
        usable = column.dtype.name in DTYPES or (column.dtype == TEXT and not column.shape)
        if not (usable and column.row_bytes):
            if always:
                raise InvalidInput(f"field {brief(name)} holds no numbers")
            job.note(
                f"{brief(name)} holds no numbers, nor one text in each row, so it was left out"
            )
            continue
        new = check_field_name(options.rename.get(name, name))
        if new in selected.columns:
            raise Stop(f"--rename gives two fields the name {brief(new)}")
        selected.columns[new] = column
        if SET + name in episode.columns and new not in FLAGS:
            selected.present[new] = as_flags(episode.columns[SET + name])
        if SIZE + name in episode.columns:
            selected.sizes[new] = episode.columns[SIZE + name]
        if name in episode.former:
            selected.former[new] = episode.former[name]
        if name in episode.specs:
            # A new name that implies a role says more than the format did.
            implied = new != name and guess_role(new) != "observation"
            selected.specs[new] = {k: v for k, v in spec.items() if k != "role" or not implied}
    selected.incidental = frozenset(options.rename.get(n, n) for n in episode.incidental)
    if spare:
        job.note(f"left out unless named in --fields: {', '.join(spare)}")
    return selected


def _without_objects(episode: Episode, options: Options) -> str:
    names = (name for name in episode.columns if not name.startswith(SET))
    picked = (name for name in names if options.picks(name, spare=name in episode.spare))
    return ",".join(glob.escape(n) for n in picked if not episode.columns[n].dtype.hasobject)


def codecs_for(episode: Episode, options: Options) -> dict[str, str]:
    """The pictures that are to be JPEG or video. Depth, masks and labels are never encoded."""
    codecs: dict[str, str] = {}
    for name, column in episode.columns.items():
        codec = options.codec or column.codec
        if codec in (None, LOSSLESS) or not is_picture(column.dtype, column.shape):
            continue
        is_camera = min(column.shape[:2]) >= _MIN_SIDE and not is_measurement(name)
        is_camera &= episode.role_of(name) == "observation"
        is_camera &= "per" not in episode.specs.get(name, {}) and name not in episode.sizes
        if codec and (is_camera or (column.files and codec == column.codec)):
            codecs |= {name: codec} if codec != JPEG or HAS_JPEG or options.codec else {}
    return codecs


@dataclasses.dataclass
class Tally:
    """An import's counts: episodes and steps stored, and episodes that had been sent before."""

    episodes: int = 0
    steps: int = 0
    # Episodes that an earlier run stored, and that are still held.
    before: int = 0


class Sink:
    """The receiving end of an import, which sends episodes to a dataset."""

    def __init__(self, client: Client, dataset: str, job: Job, tick: Callable[[], None]) -> None:
        self.tally = Tally()
        self._job, self._tick = job, tick
        self._uploader = uploader.Uploader(channel_of(client.dataset(dataset)), PART_BYTES)
        self._batch: list[Episode] = []
        self._batch_bytes = 0
        self._layout: object = None
        self._misfit: str | None = None
        self._schema = Schema()
        # The link to each episode of a chain that has been sent, by its place.
        self._links: dict[tuple[object, int], Link] = {}

    def add(self, episode: Episode) -> None:
        with self._skipping(episode):
            self._add(episode)

    def _add(self, episode: Episode) -> None:
        lacking = episode.lacking_within()
        layout = [(name, c.dtype, c.shape, name in lacking) for name, c in episode.columns.items()]
        if layout != self._layout:
            self.flush()
            self._layout, self._misfit = layout, self._declare(episode, lacking)
        if self._misfit:
            # The episodes of one file have the same fields, so the file is named once.
            source = isinstance(episode.tags, dict) and episode.tags.get("source")
            named = source and episode.naming is Naming.NUMBERED
            self._job.skip(str(source) if named else episode.origin, self._misfit)
            return
        episode = self._fitted(episode)
        size = episode.rows * episode.row_bytes
        if not self._uploader.has_room(len(self._batch) + 1, self._batch_bytes + size):
            self.flush()
        if self._uploader.has_room(1, size):
            self._batch.append(episode.holding(episode.rows))
            self._batch_bytes += size
        else:
            self._store(episode.holding(_digest_rows(episode)))
        self._tick()

    def flush(self) -> None:
        batch, self._batch, self._batch_bytes = self._batch, [], 0
        if not batch:
            return
        try:
            self._store_together(batch)
        except (InvalidInput, Conflict):
            # Nothing was stored, and only one by one can the good be told from the bad.
            for episode in batch:
                with self._skipping(episode):
                    self._store(episode)

    @contextlib.contextmanager
    def _skipping(self, episode: Episode) -> Iterator[None]:
        try:
            yield
        except (InvalidInput, Conflict) as error:
            origin = error.origin if isinstance(error, Unreadable) else episode.origin
            self._job.skip(origin, str(error), **error.details)

    def _declare(self, episode: Episode, lacking: set[str]) -> str | None:
        """Declare what inference would miss. Says why if the fields do not fit the dataset."""
        schema = self._schema = schema_or_empty(self._uploader.channel)
        asked, pictures = self._job.options.codec, codecs_for(episode, self._job.options)
        if asked == LOSSLESS:
            lossy = {name for name, field in schema.fields.items() if field.quality}
            pictures = dict.fromkeys(episode.columns.keys() & lossy, DEFAULT_CODEC)
        elif not asked:
            # A field that is there keeps its codec.
            pictures = {name: pictures[name] for name in pictures.keys() - schema.fields.keys()}
        columns, specs, implied = self._fitted(episode).columns, {}, []
        for name, column in columns.items():
            spec = dict(episode.specs.get(name, {}))
            # An export says which fields a user has declared, and which are optional.
            if spec.pop("implied", "dtype" not in spec) and name not in lacking:
                implied.append(name)
            # Otherwise a writer must be free to leave these out.
            extra = episode.role_of(name) == "extra" or column.dtype == TEXT
            if extra and "dtype" not in spec and name not in ("is_first", "reward", "discount"):
                spec["optional"] = True
            if name in lacking:
                spec["optional"] = True
            if name in pictures:
                spec["codec"] = pictures[name]
            new = name not in schema.fields and (schema.provisional or spec.get("optional"))
            if spec and (new or name in pictures):
                dtype = narrowed(np.dtype(column.dtype.name), schema.precision)
                specs[name] = (spec if new else {"codec": pictures[name]}) | {
                    "dtype": BFLOAT16 if spec.get("codec") == BFLOAT16 else dtype,
                    "shape": (None, *column.shape[1:]) if name in episode.sizes else column.shape,
                    **schema.awaited.get(name, {}),
                }
        if "reward" in schema.fields and "reward" not in columns:
            self._job.note("the source has no reward, so its rows have none")
            lacking = {*lacking, "reward"}
        for name in lacking & schema.fields.keys():
            if not (field := schema.fields[name]).optional:
                specs[name] = field_to_json(field) | {"optional": True}
        row = {
            name: Field(np.dtype(c.dtype.name), c.shape, "extra").zeros(1)
            for name, c in columns.items()
        }
        table, past_first_row = Table(1, row), episode.rows > 1
        try:
            self._schema = schema.declare(specs, empty=False).absorb([(table, past_first_row)])
            self._schema.conform(table, past_first_row)
        except (InvalidInput, Conflict) as error:
            return f"{error}; --fields, --rename and --keep-axes can make a source fit the dataset"
        if specs:
            declared = {name: field_to_json(self._schema.fields[name]) for name in specs}
            implied = [name for name in implied if declared.get(name, {}).get("optional")]
            self._uploader.channel.send(Configure({"fields": declared, "implied": implied}))
        return None

    def _fitted(self, episode: Episode) -> Episode:
        """The episode as this dataset takes it, with a note for all that it loses or lacks."""
        fields, job, columns = self._schema.fields, self._job, dict(episode.columns)
        if "discount" in columns and "discount" not in fields and not self._schema.provisional:
            alive = ~columns["is_terminal"].cut(1).read() if "is_terminal" in columns else True
            if (columns["discount"].cut(1).read() == alive).all():
                del columns["discount"]
                job.note("'discount' was left out: the dataset has none, and is_terminal tells it")
        for name in sorted((episode.incidental & columns.keys()) - fields.keys()):
            if not (self._schema.provisional or job.options.picks(name, spare=True)):
                del columns[name]
                job.note(f"{name!r} was left out, as the dataset's rows lack it; --fields adds it")
        as_files = set()
        for name, column in columns.items():
            field = fields.get(name)
            if field and column.files and field.codec == column.codec:
                as_files.add(name)
                job.note(f"{name!r} keeps the source's {field.kind.noun}, as it was encoded there")
            elif field and field.quality:
                job.note(f"{name!r} was encoded as {field.kind.noun} at quality {field.quality}")
            elif (
                field
                and column.dtype.kind == field.dtype.kind == "f"
                and (field.dtype < column.dtype or field.codec == BFLOAT16)
                and episode.specs.get(name, {}).get("codec") != BFLOAT16
            ):
                job.note(
                    f"{name!r} was rounded from {column.dtype.name} to {field.dtype_name}, as the "
                    "dataset has it; another --dataset would keep every bit"
                )
        present = {name: flags for name, flags in episode.present.items() if name in columns}
        return dataclasses.replace(
            episode, columns=columns, present=present, as_files=frozenset(as_files)
        )

    def _store_together(self, batch: list[Episode]) -> None:
        reply = self._uploader.send_together([self._linked(e, next(_ids(e))) for e in batch])
        new = reply.started
        self.tally.episodes += new
        self.tally.steps += reply.stored - new
        self.tally.before += len(batch) - new
        for episode in batch:
            self._erase_pieces(episode)

    def _erase_pieces(self, episode: Episode) -> None:
        """Erase what an earlier run stored of its rows while a file between them was missing."""
        starts, channel = {0: episode.name, **episode.seams}, self._uploader.channel
        stops = [*episode.seams, episode.rows]
        if episode.naming is Naming.UNIQUE:
            ids = list(episode.seams.values())
        else:
            spans = [(a, b) for a in starts for b in stops if 0 < b - a < episode.rows]
            ids = [next(_ids(episode.piece(starts[a], a, b))) for a, b in spans]
        for id in ids:
            # A piece may have been continued, as in `_store`.
            while rows := channel.send(GetProgress(id)).rows:
                channel.send(DeleteEpisode(id))
                self._job.note("pieces that are now part of a whole episode were erased", "episode")
                id = f"{_shorten(id)}+{rows - 1}"

    def _store(self, episode: Episode) -> None:
        """Store what is new of one episode, under the first of its ids that no other has."""
        conflict = None
        for id in _ids(episode):
            try:
                have, ended = self._uploader.compare(
                    self._outgoing(episode, id), id_is_proof=episode.naming is not Naming.CHOSEN
                )
            except Conflict as error:
                conflict = error
                continue
            outgoing = self._linked(episode, id)
            if ended and episode.repeats_last and have == episode.rows - 1:
                text = "some were imported before without their last step; a new dataset gets it"
                self._job.note(text, "episode")
                have += 1
            if have >= episode.rows:
                self.tally.before += 1
            elif ended:
                # As a writer does: what was stored stays, and a new episode goes on from its end.
                self._job.note("an ended part was there, so the rest is a new episode", "episode")
                rest = episode.starting_at(have - 1)
                name = f"{_shorten(id)}+{have - 1}"
                self._store(dataclasses.replace(rest, name=name, naming=Naming.UNIQUE, place=None))
            else:
                self._send(outgoing, have)
            self._erase_pieces(episode)
            return
        raise Conflict(
            "it was imported before with other values, by other flags or an earlier release: "
            f"import it into a new dataset ({conflict})"
        )

    def _send(self, episode: uploader.Episode, start: int) -> None:
        steps = self.tally.steps
        try:
            for rows in self._uploader.send(episode, start):
                self.tally.steps += len(rows) - (rows.start == 0)
                start = rows.stop
                self._tick()
        except (InvalidInput, Conflict):
            # An episode that is skipped leaves nothing behind.
            if start:
                with contextlib.suppress(NotFound):
                    self._uploader.channel.send(DeleteEpisode(episode.id))
            self.tally.steps = steps
            raise
        self.tally.episodes += 1

    def _outgoing(self, episode: Episode, id: str) -> uploader.Episode:
        def read(start: int, stop: int) -> Table:
            return self._schema.pack(table_from_columns(episode.read(start, stop)))

        return uploader.Episode(id, range(episode.rows), read, episode.row_bytes, tags=episode.tags)

    def _linked(self, episode: Episode, id: str) -> uploader.Episode:
        """Note the id under which an episode goes, and link it to its predecessor."""
        outgoing = self._outgoing(episode, id)
        if episode.place is not None:
            chain, number = episode.place
            self._links[episode.place] = Link(id, episode.rows)
            outgoing.follows = self._links.get((chain, number - 1))
        return outgoing


def _ids(episode: Episode) -> Iterator[str]:
    """The ids to try. None depends on where the source is, so it can be moved between runs."""
    if episode.naming is not Naming.NUMBERED:
        yield episode.name
    if episode.naming is not Naming.UNIQUE:
        digest = hashlib.sha256(str(episode.rows - episode.repeats_last).encode())
        columns, rows = episode.columns | episode.former, _digest_rows(episode)
        with blame(episode.origin):
            for name in _identifying(episode):
                if name in episode.as_files and episode.columns[name].codec == VIDEO:
                    # Video that is kept is not decoded.
                    digest.update(episode.to_read(name).read(0, 1)[0].clip)
                else:
                    digest.update(raw_bytes(columns[name].read(0, rows)))
        yield f"{_shorten(episode.name)}-{digest.hexdigest()[:12]}"


def _identifying(episode: Episode) -> list[str]:
    """Without what a flag can change in one dataset, so that a change is refused, not doubled."""
    optional = {name for name, spec in episode.specs.items() if spec.get("optional")}
    numbers = {name for name, column in episode.columns.items() if column.dtype != TEXT}
    return sorted(numbers - optional - set(FLAGS) - episode.incidental)


def _digest_rows(episode: Episode) -> int:
    row_bytes = sum(episode.columns[name].row_bytes for name in _identifying(episode))
    return min(episode.rows - episode.repeats_last, rows_in(_DIGEST_BYTES, row_bytes))


def _shorten(name: str) -> str:
    data = name.encode(errors="replace")
    if len(data) <= _NAME_BYTES:
        return name
    return data[: _NAME_BYTES - 12].decode(errors="ignore") + hashlib.sha256(data).hexdigest()[:12]
