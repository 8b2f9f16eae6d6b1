"""The public routes, for programs in any language. Most turn into one request to the service."""

import dataclasses
import math
import secrets
from collections.abc import Callable
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import Response

from replaysvc.api import models
from replaysvc.api.bodies import (
    BINARY,
    JSON_GROWTH,
    MessageResponse,
    arrays_response,
    json_response,
    parse_body,
    parse_rows,
)
from replaysvc.api.episode_posts import post_rows, post_transitions
from replaysvc.api.json_rows import arrays_from_json
from replaysvc.api.metrics import Metrics
from replaysvc.api.router import ZIP, Router
from replaysvc.api.workers import HttpCall, ThreadPools
from replaysvc.engine.read.listing import where_of
from replaysvc_core import requests
from replaysvc_core.assemble import only_batch
from replaysvc_core.errors import InvalidInput
from replaysvc_core.info import (
    DatasetInfo,
    DatasetSettings,
    EpisodeInfo,
    EpisodePage,
    EpisodeQuery,
    SnapshotInfo,
)
from replaysvc_core.messages import Buffer, Message, decode_message
from replaysvc_core.tags import tag_filter
from replaysvc_core.update import Update, UpdateReply, make_update, update_from_arrays
from replaysvc_core.wire import to_json

T = TypeVar("T")
D = "/v1/datasets/{name}"
E = D + "/episodes/{episode}"
S = D + "/snapshots/{snapshot}"
W = D + "/weights/{weights}"
P = "/v1/parts/{id}"
_ARRAYS = (BINARY, ZIP, {"reward": [0.0, 0.5], "is_first": [True, False]})
# These routes tell of this server's own part.
_CLIENT_ONLY = ("shards", "lost_shards")
_DELETED = ({"deleted": "run-1"},)


def add_dataset_routes(router: Router, workers: ThreadPools, metrics: Metrics) -> None:
    service = workers.service

    @router.add("GET", "/healthz", gives=({"status": "ok"},))
    async def health(call: HttpCall) -> Response:
        """Answers once the store is open. Needs no token."""
        return json_response({"status": "ok"})

    @router.add("GET", "/metrics", gives=("text/plain",))
    async def scrape(call: HttpCall) -> Response:
        """Prometheus metrics."""
        return await workers.read(
            call, lambda: Response(generate_latest(metrics.registry), 200, {}, CONTENT_TYPE_LATEST)
        )

    @router.add("GET", "/v1/datasets", gives=(models.Datasets,))
    async def list_datasets(call: HttpCall) -> Response:
        """Every dataset's info."""
        return await _get(workers, call, requests.ListDatasets(), "datasets")

    @router.add("PUT", D, (DatasetSettings,), (DatasetInfo,))
    async def configure(call: HttpCall) -> Response:
        """Create the dataset, or change the settings given."""

        def apply(settings: DatasetSettings) -> DatasetInfo:
            service.serve(call, requests.Configure(settings))
            return service.serve(call, requests.GetInfo())

        return await write_json(workers, call, DatasetSettings, apply)

    @router.add("GET", D, gives=(DatasetInfo,))
    async def info(call: HttpCall) -> Response:
        """The dataset's size, settings and fields."""
        return await _get(workers, call, requests.GetInfo())

    @router.add("DELETE", D, gives=_DELETED)
    async def drop(call: HttpCall) -> Response:
        """Erase the dataset with all that it holds."""
        return await _delete(workers, call, requests.DeleteDataset(), call.ref.name)

    @router.add("GET", D + "/statistics", gives=(models.Statistics,))
    async def statistics(call: HttpCall, query: models.StatisticsQuery) -> Response:
        """For each numeric vector field, over the held rows of the episodes that pass."""

        def read() -> Response:
            steps = None
            if dataclasses.replace(query, lifetime=False) != models.StatisticsQuery():
                if query.lifetime:
                    raise InvalidInput("lifetime totals are of all rows, so they take no filter")
                tag_filter(query.tag or [])
                steps = service.serve(call, requests.MatchEpisodes(query, exact=True)).step_id
            request = requests.GetStatistics(steps, query.lifetime, where_of(query))
            fields = service.serve(call, request)
            return json_response({"fields": to_json(fields)})

        return await workers.read(call, read, "bulk")

    @router.add("GET", D + "/snapshots", gives=(models.Snapshots,))
    async def list_snapshots(call: HttpCall) -> Response:
        """Oldest first. Snapshot S of dataset D is read as the dataset D@S."""
        return await _get(workers, call, requests.ListSnapshots(), "snapshots")

    @router.add("PUT", S, (models.NewSnapshot,), (SnapshotInfo,))
    async def snapshot(call: HttpCall, snapshot: str) -> Response:
        """Keep the dataset as it is now, without stopping its writers."""

        def make(given: models.NewSnapshot) -> SnapshotInfo:
            key = given.key or secrets.token_hex(16)
            return service.serve(call, requests.MakeSnapshot(snapshot, key))

        return await write_json(workers, call, models.NewSnapshot, make)

    @router.add("DELETE", S, gives=_DELETED)
    async def delete_snapshot(call: HttpCall, snapshot: str) -> Response:
        """Delete a snapshot. Its forks stay."""
        return await _delete(workers, call, requests.DeleteSnapshot(snapshot), snapshot)

    @router.add("POST", D + "/fork", (models.Fork,), (DatasetInfo,))
    async def fork(call: HttpCall) -> Response:
        """Make a new dataset that starts as this snapshot or dataset."""

        def make(given: models.Fork) -> DatasetInfo:
            service.serve(call, requests.Fork(given.to, given.key or secrets.token_hex(16)))
            return service.store.get(given.to).info()

        return await write_json(workers, call, models.Fork, make)


def add_episode_routes(router: Router, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    @router.add("POST", E + "/rows", (models.Rows, BINARY, ZIP), (models.Posted,))
    async def append_rows(call: HttpCall, episode: str, query: models.RowsQuery) -> Response:
        """Append rows as JSON, or columns as safetensors or npz. A 200 means they are on disk."""

        def store(body: Buffer) -> Response:
            tables = parse_rows(body, service.current_schema(call), limits, call.reserve)
            return json_response(post_rows(service, call, episode, tables, query))

        return await workers.write(call, store)

    @router.add("POST", E + "/transitions", (models.Transitions,), (models.Posted,))
    async def append_transitions(call: HttpCall, episode: str, query: models.PostQuery) -> Response:
        """Append transitions, aligned into rows. `offset` counts transitions."""

        def store(given: models.Transitions) -> models.Posted:
            return post_transitions(service, call, episode, given.transitions, query)

        return await write_json(workers, call, models.Transitions, store)

    @router.add("GET", D + "/episodes", gives=(EpisodePage,))
    async def list_episodes(call: HttpCall, query: EpisodeQuery) -> Response:
        """A page of episode summaries. Pass `next` as `cursor` for the one after."""
        tag_filter(query.tag or [])
        query = dataclasses.replace(query, cursor=query.cursor or None)
        return await _get(workers, call, requests.ListEpisodes(query))

    @router.add("GET", E, gives=(EpisodeInfo,))
    async def episode(call: HttpCall, episode: str) -> Response:
        """One episode's summary."""
        return await _get(workers, call, requests.GetEpisode(episode))

    @router.add("DELETE", E, gives=_DELETED)
    async def delete_episode(call: HttpCall, episode: str) -> Response:
        """Erase one episode."""
        return await _delete(workers, call, requests.DeleteEpisode(episode), episode)

    @router.add("PUT", E + "/tags", (models.NewTags,), (models.NewTags,))
    async def set_tags(call: HttpCall, episode: str) -> Response:
        """Replace the episode's tags. A 200 means that they are on disk."""

        def store(given: models.NewTags) -> Any:
            service.serve(call, requests.SetTags(episode, given.tags))
            return {"tags": given.tags}

        return await write_json(workers, call, models.NewTags, store)

    @router.add("PATCH", E + "/tags", (models.NewTags,), (models.NewTags,))
    async def add_tags(call: HttpCall, episode: str) -> Response:
        """Add to the episode's tags, and give all that it then has."""

        def store(given: models.NewTags) -> Any:
            service.serve(call, requests.SetTags(episode, given.tags, merge=True))
            return {"tags": service.serve(call, requests.GetEpisode(episode)).tags}

        return await write_json(workers, call, models.NewTags, store)

    @router.add("GET", E + "/rows", gives=_ARRAYS)
    async def read_rows(call: HttpCall, episode: str, query: models.ReadQuery) -> Response:
        """The episode's rows from number `start` up to `stop`."""

        def read() -> Response:
            known = service.current_schema(call).fields
            # A comma separates names unless it is part of one.
            lists = ([text] if text in known else text.split(",") for text in query.fields or ())
            fields = [field for names in lists for field in names if field] or None
            request = requests.ReadRows(episode, query.start, query.stop, fields, once=True)
            rows = service.serve(call, request)
            return arrays_response(rows, query.format, limits, call.reserve)

        return await workers.read(call, read, "bulk")


def add_learner_routes(router: Router, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    @router.add("POST", D + "/sample", (models.Sample,), _ARRAYS)
    async def sample(call: HttpCall, query: models.FormatQuery) -> Response:
        """One batch of arrays shaped [batch_size, length, ...], once the dataset is ready."""
        given = await workers.parsed(call, lambda body: parse_body(models.Sample, body, limits))
        request = models.draw_request(given)

        def draw() -> Response:
            reply = service.serve(call, request)
            call.reserve(sum(p.dtype.itemsize * math.prod(p.shape) for p in reply.plans.values()))
            return arrays_response(only_batch(reply), query.format, limits, call.reserve)

        return await workers.when_ready(call, given.get("timeout"), draw)

    @router.add("POST", D + "/update", (models.Update, BINARY), (UpdateReply,))
    async def update(call: HttpCall) -> Response:
        """Set priorities or mutable fields, as JSON or safetensors. A 200 means it is on disk."""

        def parse(body: Buffer) -> Update:
            if body[4:8] == bytes(4):
                return update_from_arrays(decode_message(body).arrays)
            call.reserve(JSON_GROWTH * len(body))
            given = parse_body(models.Update, body, limits)
            fields = arrays_from_json(given.fields or {}, service.current_schema(call))
            priority = {} if given.priority is None else {"priority": given.priority}
            numbers = arrays_from_json({"step_id": given.step_id} | priority)
            return make_update(numbers.get("step_id"), numbers.get("priority"), fields)

        return await workers.write(
            call, lambda body: json_response(service.serve(call, requests.UpdateSteps(parse(body))))
        )

    @router.add("PUT", W, (BINARY,), ({"version": 12},))
    async def put_weights(call: HttpCall, weights: str) -> Response:
        """Store a safetensors file as the next version of these weights."""

        def store(body: Buffer) -> Response:
            request = requests.PutWeights(weights, decode_message(body).arrays)
            return json_response({"version": service.serve(call, request)})

        return await workers.write(call, store)

    @router.add("GET", W, gives=(BINARY,))
    async def get_weights(call: HttpCall, weights: str, query: models.WeightsQuery) -> Response:
        """The newest version, with its number as the ETag. A 204 means that none is so new."""

        def read() -> Response:
            found = service.serve(call, requests.GetWeights(weights, query.newer_than))
            if found is None:
                return Response(status_code=204)
            version, arrays = found
            response = MessageResponse(Message({"version": version}, arrays))
            response.headers["ETag"] = f'"{version}"'
            return response

        return await workers.read(call, read, "bulk")


def add_parts_routes(router: Router, workers: ThreadPools) -> None:
    @router.add("PUT", P, (BINARY,), ({"received": 524288},))
    async def put_part(call: HttpCall, id: str, query: models.PartQuery) -> Response:
        """Part of a large body. A request with the header `Replaysvc-Parts: ID` takes the whole."""
        part = await workers.body(call)
        count = await workers.run(
            "write", "", lambda: workers.parts.add(id, query.offset, query.size, part)
        )
        return json_response({"received": count})

    @router.add("DELETE", P, gives=_DELETED)
    async def delete_parts(call: HttpCall, id: str) -> Response:
        """Free a body's parts. Otherwise they go after two minutes without use."""
        await workers.run("write", "", lambda: workers.parts.discard(id))
        return json_response({"deleted": id})


async def write_json(
    workers: ThreadPools, call: HttpCall, kind: type[T], change: Callable[[T], Any]
) -> Response:
    """A write whose body and reply are JSON."""

    def run(body: Buffer) -> Response:
        call.reserve(JSON_GROWTH * len(body))
        return json_response(to_json(change(parse_body(kind, body, workers.limits)), _CLIENT_ONLY))

    return await workers.write(call, run)


async def _get(
    workers: ThreadPools, call: HttpCall, request: requests.Request[Any], key: str = ""
) -> Response:
    """The request's reply as JSON, under `key` if that is given."""

    def run() -> Response:
        reply = to_json(workers.service.serve(call, request), _CLIENT_ONLY)
        return json_response({key: reply} if key else reply)

    return await workers.read(call, run)


async def _delete(
    workers: ThreadPools, call: HttpCall, request: requests.Request[None], name: str
) -> Response:
    def run(_: Buffer) -> Response:
        workers.service.serve(call, request)
        return json_response({"deleted": name})

    return await workers.write(call, run)
