"""Reads an episode's rows, in as many requests as the store's limit needs."""

import dataclasses

from replaysvc_core.arrays import Columns
from replaysvc_core.errors import TooLarge
from replaysvc_core.fields.names import SET, SIZE
from replaysvc_core.fields.ragged import joined
from replaysvc_core.requests import Channel, GetSchema, ReadRows


def read_rows(channel: Channel, request: ReadRows) -> Columns:
    try:
        return channel.send(request)
    except TooLarge as error:
        if not error.details.get("max_rows"):
            raise
        first, end, step = (error.details[key] for key in ("start", "stop", "max_rows"))
    pages = [
        read_rows(channel, dataclasses.replace(request, start=row, stop=min(row + step, end)))
        for row in range(first, end, step)
    ]
    once = channel.send(GetSchema()).per_episode if request.once else {}
    return {
        name: column
        if name.removeprefix(SET).removeprefix(SIZE) in once
        else joined([page[name] for page in pages])
        for name, column in pages[0].items()
    }
