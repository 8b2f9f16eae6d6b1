"""The private routes, by which the Python client sends the requests of `replaysvc_core`."""

from typing import Any, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from replaysvc.api.access import PYTHON_ROUTES, require_writer
from replaysvc.api.bodies import MessageResponse
from replaysvc.api.metrics import ROUTE
from replaysvc.api.router import Router
from replaysvc.api.workers import HttpCall, ThreadPools
from replaysvc_core import requests
from replaysvc_core.identity import SEAT_HEADER
from replaysvc_core.messages import Buffer, Message, decode_message
from replaysvc_core.small_uploads import unpack_together
from replaysvc_core.wire import from_message, to_message

_KINDS: dict[tuple[str, str], type[requests.Request[Any]]] = {
    (kind.method, kind.operation): kind for kind in get_args(requests.AnyRequest)
}
# The threads for reads that are not quick queries, and for writes that others may be waiting for.
_POOLS: dict[type, str] = (
    dict.fromkeys(
        (
            requests.ReadRows,
            requests.GetWeights,
            requests.GetStatistics,
            requests.GetSummaries,
            requests.FindProblems,
        ),
        "bulk",
    )
    | dict.fromkeys(
        (
            requests.ReadWindows,
            requests.GetChunks,
            requests.GetChunkFiles,
            requests.GetSegmentField,
            requests.Follow,
            requests.ReadStretches,
            requests.Pay,
            requests.NoteUse,
            requests.CallLimiter,
        ),
        "sample",
    )
    | dict.fromkeys((requests.Share, requests.Settle), "shards")
)


def add_protocol_routes(router: Router, workers: ThreadPools) -> None:
    service, waits = workers.service, workers.waits

    @router.add("DELETE", PYTHON_ROUTES + "datasets/{name}/{operation}")
    @router.add("POST", PYTHON_ROUTES + "{operation}")
    @router.add("POST", PYTHON_ROUTES + "datasets/{name}/{operation}")
    async def serve(call: HttpCall, operation: str) -> Response:
        scope, is_held = call.http.scope, False
        if (kind := _KINDS.get((call.http.method, operation))) is None:
            raise HTTPException(404)
        scope[ROUTE], call.ref.seat = operation, call.http.headers.get(SEAT_HEADER, "")

        def parse(body: Buffer) -> requests.Request[Any]:
            if kind.method == "DELETE":
                return from_message(kind, Message({"value": dict(call.http.query_params)}))
            if kind is requests.Append and (query := scope["query_string"]):
                return requests.Append(
                    unpack_together([body]), "soon" if query == b"soon" else "now"
                )
            return from_message(kind, decode_message(body)).checked()

        def answer(request: requests.Request[Any]) -> Response:
            nonlocal is_held
            reply = service.serve(call, request)
            is_held = isinstance(request, requests.Append) and request.upload.held
            is_held = is_held and reply.allowance == 0
            return MessageResponse(to_message(reply))

        if not kind.writes:
            request = await workers.parsed(call, parse)
            if isinstance(request, requests.DrawBatches):
                return await workers.when_ready(call, request.wait, lambda: answer(request))
            return await workers.read(call, lambda: answer(request), _POOLS.get(kind, "query"))
        require_writer(scope)
        response = await workers.write(
            call, lambda body: answer(parse(body)), _POOLS.get(kind, "write")
        )
        if is_held:
            waits.must_wait(scope, "paced writer", call.label, "learners are behind")
        else:
            waits.may_go_on(scope)
        return response
