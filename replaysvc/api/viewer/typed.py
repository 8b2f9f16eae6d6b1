"""Filters by tag, as people type them into a box or an address."""

import contextlib
import json
import re

from replaysvc.api.viewer.source import Source
from replaysvc_core.errors import InvalidInput
from replaysvc_core.info import EpisodeFilters
from replaysvc_core.requests import MatchEpisodes
from replaysvc_core.tags import MAX_TAGS, tag_filter

_PLAIN = re.compile(r"[\w.-]+(=[\w.-]+)?")


def typed_tags(source: Source, text: str) -> list[str]:
    """From JSON, or from tags with commas or spaces between them, of which `key=a|b` is either.

    Text that some episode has as one tag is that tag, whatever it holds.
    """

    def read(text: str, separators: list[str | None]) -> list[str]:
        if _PLAIN.fullmatch(text):
            return [text]
        for tag in dict.fromkeys((text, text.strip())):
            if len(source.send(MatchEpisodes(EpisodeFilters(tag=[tag]))).rows):
                return [tag]
        if text.lstrip().startswith(("{", "[")):
            with contextlib.suppress(json.JSONDecodeError, RecursionError):
                return [*tag_filter(json.loads(text))]
        text = re.sub(r" ?([=|<>]) ?", r"\1", text)
        if not separators:
            key, _, values = text.partition("=")
            return [*tag_filter({key: values.split("|")} if "|" in values else text)]
        if len(parts := text.split(separators[0])) > MAX_TAGS:
            raise InvalidInput(f"an episode has at most {MAX_TAGS} tags, and these are more")
        # Each of several values may have spaces in it.
        if "|" in text and text.count("=") == 1 and not separators[0]:
            *others, key = text.partition("=")[0].split() or [""]
            parts = [*others, f"{key}={text.partition('=')[2].strip()}"]
        return [tag for part in parts if part.strip() for tag in read(part, separators[1:])]

    # Text with no tag in it matches nothing, rather than everything.
    return read(text, [",", None]) or [text]
