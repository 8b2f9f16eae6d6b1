"""Which of a source's fields are imported, and under what names."""

import dataclasses
from collections.abc import Iterable, Iterator

from replaysvc_client._arrays import DTYPES
from replaysvc_client._checks import brief, check_field_name
from replaysvc_client._fields import FLAGS, guess_role
from replaysvc_client.errors import InvalidInput

from .episode import Episode
from .job import Job, Options, matches
from .problems import Stop, Unreadable


def select(episodes: Iterable[Episode], job: Job) -> Iterator[Episode]:
    for number, episode in enumerate(episodes):
        if not number:
            _check_names(episode, job.options)
        with job.skipping(episode.origin):
            yield _select(episode, job)


def _check_names(episode: Episode, options: Options) -> None:
    """A mistyped name stops the import before anything is stored."""
    names = list(episode.columns)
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
    selected = dataclasses.replace(episode, columns={}, specs={})
    spare = []
    for name, column in episode.columns.items():
        spec = episode.specs.get(name, {})
        always = name in (*FLAGS, "reward") or (spec.get("role") or guess_role(name)) == "action"
        if not (always or options.picks(name, spare=name in episode.spare)):
            if name in episode.spare and options.fields == ("*",):
                spare.append(name)
            continue
        if column.dtype.hasobject:
            raise Unreadable(
                episode.origin,
                f"field {brief(name)} holds pickled or other objects, which are never loaded; "
                "name the other fields with --fields",
            )
        if column.dtype.name not in DTYPES or not column.row_bytes:
            if always:
                raise InvalidInput(f"field {brief(name)} holds no numbers")
            job.note(f"{brief(name)} holds no numbers, so it was left out")
            continue
        new = check_field_name(options.rename.get(name, name))
        if new in selected.columns:
            raise Stop(f"--rename gives two fields the name {brief(new)}")
        selected.columns[new] = column
        if name in episode.specs:
            # A new name that implies a role says more than the format did.
            implied = new != name and guess_role(new) != "observation"
            selected.specs[new] = {k: v for k, v in spec.items() if k != "role" or not implied}
    if spare:
        job.note(f"left out unless named in --fields: {', '.join(spare)}")
    return selected
