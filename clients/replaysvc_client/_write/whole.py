"""Stores an episode that is in memory: in one request if the store takes that, else in several."""

from __future__ import annotations

import contextlib
import functools

from replaysvc_client._write.packing import Packer
from replaysvc_core.errors import ReplayError, TooLarge
from replaysvc_core.requests import Channel, DeleteEpisode, schema_or_empty
from replaysvc_core.schema import Schema, Table
from replaysvc_core.tags import Tags
from replaysvc_core.upload import Link, check_is_first
from replaysvc_core.uploader import Episode, Uploader

# Past this an episode is split without first finding out whether the store would take it whole.
_MAX_UPLOAD_BYTES = 1 << 30
# The store packs an episode below this size sooner than it could be asked for its schema.
_PACKED_HERE_FROM = 1 << 18


def add_episode(
    channel: Channel,
    id: str,
    table: Table,
    tags: Tags | None,
    follows: Link | None,
    limited: bool,
    *,
    can_resume: bool,
) -> None:
    """Unless the caller `can_resume` it by its id, an episode that stops part way is deleted."""
    schema = Packer(channel).schema_for(table) if table.nbytes > _PACKED_HERE_FROM else Schema()
    table = schema.pack(table)
    read = functools.partial(schema.cut, table)
    size = table.nbytes
    episode = Episode(id, range(table.rows), read, -(-size // table.rows), True, tags, follows)
    uploader = Uploader(channel, min(size // 2, _MAX_UPLOAD_BYTES // 4), limited, retags=True)
    uploader.unique_ids = not can_resume
    try:
        if size <= _MAX_UPLOAD_BYTES:
            uploader.send_together([episode])
            return
    except TooLarge as error:
        if "max_bytes" not in error.details:
            raise
    _send_in_parts(uploader, episode, table, can_resume)


def _send_in_parts(uploader: Uploader, episode: Episode, table: Table, can_resume: bool) -> None:
    # The whole is checked first, so that a fault in a late row stores no early ones.
    schema, past_first_row = schema_or_empty(uploader.channel), table.rows > 1
    table = schema.without_filler(table, slice(1))
    columns = schema.absorb([(table, past_first_row)]).conform(table, past_first_row)
    if "is_first" in columns:
        check_is_first(columns["is_first"], 0, episode.id)
    try:
        list(uploader.send(episode, 0))
    except BaseException:
        if not can_resume:
            with contextlib.suppress(ReplayError):
                uploader.channel.send(DeleteEpisode(episode.id), 0)
        raise
