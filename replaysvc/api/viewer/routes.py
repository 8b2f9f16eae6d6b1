"""The routes that only the viewer uses."""

from collections.abc import Callable
from typing import Annotated

import numpy as np
from fastapi import APIRouter, FastAPI, Query, Request
from starlette.responses import Response

from replaysvc.api.access import may_write
from replaysvc.api.bodies import JSON_GROWTH, arrays_response, json_response, parse_model
from replaysvc.api.viewer import batches, episodes, figures, pictures, queries, series
from replaysvc.api.viewer.replies import reply
from replaysvc.api.viewer.rows import Rows, parse_steps
from replaysvc.api.viewer.status import status
from replaysvc.api.workers import Call, Ref, ThreadPools
from replaysvc.engine.dataset import OpenDataset
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.messages import Buffer, Json, Message
from replaysvc_core.tags import edited_tags
from replaysvc_core.update import ROW_MASK

_D = "/datasets/{name}"
_E = _D + "/episodes/{id}"
_MAX_PICTURES, _MAX_VALUES, _MAX_CHARTED = 256, 1 << 16, 1 << 22
_FIRST_ROW = "sample/first_row"


def add_viewer_routes(app: FastAPI, workers: ThreadPools) -> None:
    store, limits = workers.service.store, workers.limits
    router = APIRouter(prefix="/viewer/api", include_in_schema=False)

    async def of_dataset(
        ref: Call, make: Callable[[OpenDataset], Json | Message | bytes]
    ) -> Response:
        return await workers.view(ref, lambda: reply(ref.http, make(store.require(ref))))

    async def of_rows(ref: Call, make: Callable[[Rows], Json | Message]) -> Response:
        return await of_dataset(ref, lambda dataset: make(Rows(dataset, limits, ref.reserve)))

    @router.get("/status")
    async def viewer_status(
        request: Request, query: Annotated[queries.StatusQuery, Query()]
    ) -> Response:
        own = {"may_write": may_write(request.scope), "waits": workers.waits.current()}
        # Not on the viewer's threads, where it would wait behind pictures and pass for silence.
        call = Call(request, query.dataset or "")
        return await workers.read(call, lambda: reply(request, status(store, query) | own))

    @router.get(_D + "/profile")
    async def viewer_profile(ref: Ref) -> Response:
        return await of_dataset(ref, lambda dataset: figures.profile(dataset.catalog))

    @router.get(_D + "/draws")
    async def viewer_draws(ref: Ref) -> Response:
        return await of_dataset(ref, figures.draws)

    @router.get(_D + "/episodes")
    async def viewer_episodes(ref: Ref, query: Annotated[queries.PageQuery, Query()]) -> Response:
        return await of_dataset(ref, lambda dataset: episodes.browse(dataset.catalog, query))

    @router.delete(_D + "/episodes")
    async def viewer_erase(ref: Ref, query: Annotated[queries.EraseQuery, Query()]) -> Response:
        return await workers.write(
            ref, lambda _: json_response({"erased": episodes.erase(store.writable(ref), query)})
        )

    @router.get(_E + "/next")
    async def viewer_next(
        ref: Ref, id: str, query: Annotated[queries.NeighbourQuery, Query()]
    ) -> Response:
        return await of_dataset(ref, lambda dataset: {"id": episodes.neighbour(dataset, id, query)})

    @router.post(_E + "/tags")
    async def viewer_tags(ref: Ref, id: str) -> Response:
        def edit(body: Buffer) -> Response:
            ref.reserve(JSON_GROWTH * len(body))
            given = parse_model(queries.TagEdit, body, limits)
            store.writable(ref).change_tags(
                id, lambda old: edited_tags(old, given.add, given.remove)
            )
            return json_response({})

        return await workers.write(ref, edit)

    @router.get(_E + "/find")
    async def viewer_find(
        ref: Ref, id: str, query: Annotated[queries.FindQuery, Query()]
    ) -> Response:
        return await of_rows(ref, lambda rows: rows.find(id, query.what, query.row, query.backward))

    @router.get(_E + "/npz")
    async def viewer_npz(ref: Ref, id: str) -> Response:
        def pack(dataset: OpenDataset) -> bytes:
            schema = dataset.catalog.schema
            names = [*schema.fields, *(SET + name for name in schema.mutable), STEP_ID]
            columns = workers.service.read_rows(ref, id, None, None, names)
            if first := columns.pop(STEP_ID)[0] & ROW_MASK:
                columns[_FIRST_ROW] = np.array(first)
            return bytes(arrays_response(columns, "npz", limits, ref.reserve).body)

        return await of_dataset(ref, pack)

    @router.get(_D + "/values")
    async def viewer_values(ref: Ref, query: Annotated[queries.ValuesQuery, Query()]) -> Response:
        return await of_rows(
            ref, lambda rows: rows.message(parse_steps(query.rows, _MAX_VALUES), query.field)
        )

    @router.get(_D + "/series")
    async def viewer_series(ref: Ref, query: Annotated[queries.SeriesQuery, Query()]) -> Response:
        return await of_rows(
            ref, lambda rows: series.series(rows, parse_steps(query.rows, _MAX_CHARTED), query)
        )

    @router.get(_D + "/pictures")
    async def viewer_pictures(
        ref: Ref, query: Annotated[queries.PictureQuery, Query()]
    ) -> Response:
        return await of_rows(
            ref, lambda rows: pictures.pictures(rows, parse_steps(query.rows, _MAX_PICTURES), query)
        )

    @router.get(_D + "/pixel")
    async def viewer_pixel(ref: Ref, query: Annotated[queries.PixelQuery, Query()]) -> Response:
        return await of_rows(
            ref, lambda rows: pictures.pixel(rows, parse_steps(query.rows, 1), query)
        )

    @router.get(_D + "/batch")
    async def viewer_batch(ref: Ref) -> Response:
        given = ref.http.query_params.multi_items()
        return await of_dataset(ref, lambda dataset: batches.sampled_batch(dataset, given))

    @router.get(_D + "/last-batch")
    async def viewer_last_batch(
        ref: Ref, query: Annotated[queries.LearnerQuery, Query()]
    ) -> Response:
        return await of_dataset(
            ref, lambda dataset: batches.learners_batch(dataset, query.learner, query.stream)
        )

    app.include_router(router)
