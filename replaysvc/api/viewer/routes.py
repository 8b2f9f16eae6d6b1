"""The routes that only the viewer uses."""

from collections.abc import Callable

import numpy as np
from starlette.responses import Response

from replaysvc.api.access import may_write
from replaysvc.api.bodies import arrays_response, json_response
from replaysvc.api.router import Router
from replaysvc.api.routes import write_json
from replaysvc.api.viewer import batches, episodes, figures, pictures, queries, series
from replaysvc.api.viewer.replies import reply
from replaysvc.api.viewer.rows import Rows, parse_steps
from replaysvc.api.viewer.source import Source
from replaysvc.api.viewer.status import status
from replaysvc.api.workers import HttpCall, ThreadPools
from replaysvc_core.fields.names import SET, STEP_ID
from replaysvc_core.messages import Json, Message
from replaysvc_core.requests import EditTags, GetEpisode, GetSchema, ReadRows
from replaysvc_core.tags import spelt_tags
from replaysvc_core.update import ROW_MASK

_D = "/viewer/api/datasets/{name}"
_E = _D + "/episodes/{id}"
_MAX_PICTURES, _MAX_VALUES, _MAX_CHARTED = 256, 1 << 16, 1 << 22
_FIRST_ROW = "sample/first_row"


def add_viewer_routes(router: Router, workers: ThreadPools) -> None:
    service, limits = workers.service, workers.limits

    async def of_dataset(
        call: HttpCall, make: Callable[[Source], Json | Message | bytes]
    ) -> Response:
        return await workers.view(call, lambda: reply(call.http, make(Source(service, call))))

    async def of_rows(call: HttpCall, make: Callable[[Rows], Json | Message]) -> Response:
        return await of_dataset(call, lambda source: make(Rows(source, limits, call.reserve)))

    @router.add("GET", "/viewer/api/status")
    async def viewer_status(call: HttpCall, query: queries.StatusQuery) -> Response:
        extra = {"may_write": may_write(call.http.scope), "waits": workers.waits.current()}
        # Not on the viewer's threads, where it would wait behind pictures and pass for silence.
        call.ref.name = query.dataset or ""
        return await workers.read(
            call, lambda: reply(call.http, status(service, query) | extra), "status"
        )

    @router.add("GET", _D + "/profile")
    async def viewer_profile(call: HttpCall) -> Response:
        return await of_dataset(call, figures.profile)

    @router.add("GET", _D + "/problems")
    async def viewer_problems(call: HttpCall, query: queries.ProblemsQuery) -> Response:
        return await of_dataset(call, lambda source: figures.problems(source, query.episode))

    @router.add("GET", _D + "/draws")
    async def viewer_draws(call: HttpCall) -> Response:
        return await of_dataset(call, figures.draws)

    @router.add("GET", _D + "/episodes")
    async def viewer_episodes(call: HttpCall, query: queries.PageQuery) -> Response:
        return await of_dataset(call, lambda source: episodes.browse(source, query))

    @router.add("DELETE", _D + "/episodes")
    async def viewer_erase(call: HttpCall, query: queries.CountedQuery) -> Response:
        return await workers.write(
            call, lambda _: json_response({"erased": episodes.erase(Source(service, call), query)})
        )

    @router.add("POST", _D + "/tags")
    async def viewer_tag_all(call: HttpCall, query: queries.CountedQuery) -> Response:
        def edit(given: queries.TagEdit) -> Json:
            # With one id, all edits but the first would be taken for its copies.
            call.id = None
            return {"tagged": episodes.tag(Source(service, call), query, given)}

        return await write_json(workers, call, queries.TagEdit, edit)

    @router.add("GET", _E + "/next")
    async def viewer_next(call: HttpCall, id: str, query: queries.NeighbourQuery) -> Response:
        return await of_dataset(call, lambda source: {"id": episodes.neighbour(source, id, query)})

    @router.add("POST", _E + "/tags")
    async def viewer_tags(call: HttpCall, id: str) -> Response:
        def edit(given: queries.TagEdit) -> Json:
            before = (source := Source(service, call)).send(GetEpisode(id)).tags
            source.send(EditTags(id, given.add, given.remove))
            return {"before": spelt_tags(before)}

        return await write_json(workers, call, queries.TagEdit, edit)

    @router.add("GET", _E + "/find")
    async def viewer_find(call: HttpCall, id: str, query: queries.FindQuery) -> Response:
        return await of_rows(
            call, lambda rows: rows.find(id, query.what, query.row, query.backward)
        )

    @router.add("GET", _E + "/npz")
    async def viewer_npz(call: HttpCall, id: str) -> Response:
        def pack(source: Source) -> bytes:
            schema = source.send(GetSchema())
            names = [*schema.fields, *(SET + name for name in schema.mutable), STEP_ID]
            columns = source.send(ReadRows(id, fields=names))
            if first := columns.pop(STEP_ID)[0] & ROW_MASK:
                columns[_FIRST_ROW] = np.array(first)
            return bytes(arrays_response(columns, "npz", limits, call.reserve).body)

        return await of_dataset(call, pack)

    @router.add("GET", _D + "/values")
    async def viewer_values(call: HttpCall, query: queries.ValuesQuery) -> Response:
        return await of_rows(
            call, lambda rows: rows.message(parse_steps(query.rows, _MAX_VALUES), query.field)
        )

    @router.add("GET", _D + "/series")
    async def viewer_series(call: HttpCall, query: queries.SeriesQuery) -> Response:
        return await of_rows(
            call, lambda rows: series.series(rows, parse_steps(query.rows, _MAX_CHARTED), query)
        )

    @router.add("GET", _D + "/pictures")
    async def viewer_pictures(call: HttpCall, query: queries.PictureQuery) -> Response:
        return await of_rows(
            call,
            lambda rows: pictures.pictures(rows, parse_steps(query.rows, _MAX_PICTURES), query),
        )

    @router.add("GET", _D + "/pixel")
    async def viewer_pixel(call: HttpCall, query: queries.PixelQuery) -> Response:
        return await of_rows(
            call, lambda rows: pictures.pixel(rows, parse_steps(query.rows, 1), query)
        )

    @router.add("GET", _D + "/batch")
    async def viewer_batch(call: HttpCall) -> Response:
        given = call.http.query_params.multi_items()
        return await of_dataset(call, lambda source: batches.sampled_batch(source, given))

    @router.add("GET", _D + "/last-batch")
    async def viewer_last_batch(call: HttpCall, query: queries.LearnerQuery) -> Response:
        return await of_dataset(call, lambda source: batches.learners_batch(source, query))
