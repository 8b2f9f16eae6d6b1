"""The entry point: a client of one store."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from replaysvc_client._dataset import Dataset
from replaysvc_client._http import HttpStore
from replaysvc_client._session import Session
from replaysvc_client._shards.ring import Ring
from replaysvc_core import requests
from replaysvc_core.checks import (
    brief,
    check_about,
    check_count,
    check_name,
    check_seconds,
    is_number,
)
from replaysvc_core.errors import InvalidInput, ReplayError
from replaysvc_core.fields import checked_declaration
from replaysvc_core.identity import MAX_LABEL
from replaysvc_core.info import DatasetInfo, DatasetSettings
from replaysvc_core.owner import server_of
from replaysvc_core.requests import Store

_Path = str | os.PathLike[str]


class Client:
    """A store, over HTTP (`connect`) or in process (`replaysvc.open`). Safe between threads."""

    def __init__(self, store: Store | Ring) -> None:
        self._store = store
        self._session = Session(store if isinstance(store, Ring) else Ring([store], False, None))

    def dataset(
        self,
        name: str,
        *,
        max_steps: int | None = None,
        max_bytes: int | None = None,
        fields: Mapping[str, Any] | None = None,
        precision: int | None = None,
        idle_timeout: float | None = None,
        limiter: Mapping[str, float] | Literal[False] | None = None,
        shrink: bool = False,
        erase: Literal["episodes", "rows"] | None = None,
        about: Mapping[str, Any] | None = None,
    ) -> Dataset:
        """Get a dataset by its name, and create it or change its settings if any are given.

        With no setting, this asks nothing of the store, and the first write creates the dataset.
        Settings that are left out stay as they are.

        Args:
            name: The dataset's name, or `NAME@snapshot` for a snapshot.
            max_steps: The step budget, past which the oldest rows are erased. 0 means no limit,
                as in a new dataset.
            max_bytes: A budget for the rows' compressed size. 0 means no limit.
            fields: Declarations by field name, each a `Field` or a dict of its attributes. Fields
                that are not declared are inferred from the first rows.
            precision: 16 or 32, to narrow inferred fields to that many bits.
            idle_timeout: The seconds of silence after which a running episode is ended.
            limiter: The replay ratio to keep: a dict with `ratio`, and maybe `tolerance` and
                `min_steps`. False turns it off.
            shrink: Allow a budget below the current size, which erases data.
            erase: What the budget takes at a time. A new dataset has "episodes", which takes an
                ended episode whole. "rows" trims the oldest rows, and no more than it must.
            about: Any JSON, up to 1 MiB, such as the frame rate or a run's config. It replaces the
                last, and `info().about` gives it back.
        """
        check_name(name, "a dataset's name")
        channel, settings = self._session.channel(name), DatasetSettings()
        if max_steps is not None:
            settings["max_steps"] = check_count(max_steps, "max_steps")
        if max_bytes is not None:
            settings["max_bytes"] = check_count(max_bytes, "max_bytes")
        if precision is not None:
            settings["precision"] = check_count(precision, "precision")
        if idle_timeout is not None:
            settings["idle_timeout"] = check_seconds(idle_timeout, "idle_timeout") or 0
        if erase is not None:
            if erase not in ("episodes", "rows"):
                raise InvalidInput(f"erase must be 'episodes' or 'rows', got {brief(erase)}")
            settings["erase"] = erase
        if about is not None:
            settings["about"] = check_about(about)
        if fields is not None:
            settings["fields"] = _declarations(fields)
        if limiter is not None:
            settings["limiter"] = _limiter(limiter)
        if settings:
            channel.send(requests.Configure(settings | {"shrink": bool(shrink)}))
            self._session.forget_schema(name)
        channel.settings.update(settings)
        return Dataset(self._session, channel)

    def datasets(self) -> list[DatasetInfo]:
        """List the size and settings of every dataset, sorted by name."""
        return self._session.channel("").send(requests.ListDatasets())

    def delete_dataset(self, name: str) -> None:
        """Erase a dataset with all that it holds. Raises NotFound if it does not exist.

        Its handles, writers and streams raise NotFound from then on, even if the name is used
        again.
        """
        channel = self._session.channel(check_name(name, "a dataset's name"))
        channel.send(requests.DeleteDataset())
        self._session.deleted.update(channel.identities())

    def close(self) -> None:
        """Store all queued rows and updates, and then close the connection or the store.

        This closes the client's writers and streams. If any rows cannot be stored, it raises and
        says how many.
        """
        self._session.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaysvc Client of {self._store}>"


def connect(
    url: _Path | Sequence[str] | None = None,
    token: str | None = None,
    *,
    address_file: _Path | Sequence[_Path] | None = None,
    retry_seconds: float | None = 60,
    ca_file: str | os.PathLike[str] | None = None,
    trust_env: bool = False,
    allow_lost_shards: bool = False,
    label: str | None = None,
) -> Client:
    """Make a client of a server, of several that are the shards of one store, or of a directory.

    Nothing is sent until the first call, so the server may start later. Every command and adapter
    connects through this function, and so reads the same environment variables.

    Args:
        url: The server's URL. Several are shards, in any order, and one of those leads to the rest.
            A directory gives the server that owns it, or else opens the store in this process. By
            default `REPLAYSVC_STORE`.
        token: The bearer token. By default `REPLAYSVC_TOKEN`; an empty string sends none.
        address_file: In place of `url`, the file or files to which servers write their URLs.
        retry_seconds: How long each call retries a silent server before it raises Unreachable. None
            retries for ever.
        ca_file: The certificate authority to trust for https. By default `REPLAYSVC_CA_FILE`.
        trust_env: Use the proxy that the environment's variables name.
        allow_lost_shards: Let reads go on without a lost shard's data, where they would wait for
            it.
        label: The name under which the viewer shows this client's batches and waits. By default
            `REPLAYSVC_LABEL`, or else the script's name and the process id.
    """
    if url is None and not address_file:
        url = os.environ.get("REPLAYSVC_STORE")
    url = url if not isinstance(url, str) or url.strip() else None
    if bool(url) == bool(address_file):
        raise InvalidInput(
            "name a store by either a URL, a directory or an address_file, or set REPLAYSVC_STORE"
        )
    token = os.environ.get("REPLAYSVC_TOKEN") if token is None else token
    ca_file = ca_file or os.environ.get("REPLAYSVC_CA_FILE")
    seconds = check_seconds(retry_seconds, "retry_seconds")
    label = os.environ.get("REPLAYSVC_LABEL") if label is None else label
    if label is not None and not (isinstance(label, str) and len(label) <= MAX_LABEL):
        raise InvalidInput(f"a label is text of at most {MAX_LABEL} characters, got {brief(label)}")
    if isinstance(url, os.PathLike) or (isinstance(url, str) and _is_directory(url)):
        directory = os.path.expanduser(url)
        if server_of(directory) is None:
            return _open_in_process(directory, seconds)
        url, address_file = None, directory
    if isinstance(url, str):
        url = re.split(r"\s*,\s*(?=[A-Za-z]+://)", url.strip().removesuffix(","))
    if isinstance(address_file, (str, os.PathLike)):
        address_file = [address_file]
    token, ca_file = token.strip() if token else None, os.path.abspath(ca_file) if ca_file else None
    addresses: list[tuple[str | None, str | None]] = [(one, None) for one in url or ()]
    addresses += [(None, os.path.abspath(path)) for path in address_file or ()]
    stores: list[Store] = [
        HttpStore(one, file, token, seconds, ca_file, trust_env, label) for one, file in addresses
    ]
    if len({repr(store).rstrip("/") for store in stores}) < len(stores):
        raise InvalidInput(f"a shard is listed twice in {stores}")
    return Client(Ring(stores, bool(allow_lost_shards), seconds))


def _is_directory(text: str) -> bool:
    """A URL that lacks or misspells its scheme is a mistake, and not a directory to create."""
    mistaken = re.match(r"\s*(https?:|localhost\s*$|[\d.]{7,}\s*$|[^/]*:\d+(/|,|\s*$))", text, re.I)
    return "://" not in text and (not mistaken or os.path.isdir(text))


def _open_in_process(directory: str, retry_seconds: float | None) -> Client:
    """The store is optional, so it is found by its name. It imports nothing of the client."""
    try:
        embedded = importlib.import_module("replaysvc.embedded")
    except ImportError as error:
        raise ReplayError(
            f"no server owns {directory}, and opening it in this process needs the package "
            f"replaysvc ({error}): install that, or run `replaysvc serve` on the directory"
        ) from None
    return Client(embedded.shared_store(directory, retry_seconds))


def _declarations(fields: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(fields, Mapping):
        raise InvalidInput(f"fields must map names to declarations, got {brief(fields)}")
    return {name: checked_declaration(name, spec) for name, spec in fields.items()}


def _limiter(given: Any) -> dict[str, float] | Literal[False]:
    if given is False:
        return False
    if isinstance(given, Mapping) and all(is_number(value) for value in given.values()):
        return {key: float(value) for key, value in given.items()}
    raise InvalidInput(f"limiter must be False or a dict of numbers, got {brief(given)}")
