"""The public routes, as a program without our client uses them."""

import io
import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from replaysvc_client import connect
from support.cells import assert_episode, assert_same, rows

D = "/v1/datasets/train"
E = f"{D}/episodes/e"


def read(server, query=""):
    return server.request("GET", f"{E}/rows?format=json{query}").json()


def npz(arrays, save=np.savez):
    buffer = io.BytesIO()
    save(buffer, **arrays)
    return buffer.getvalue()


def step(number, **more):
    return {"obs": [number], "action": number + 10, "reward": 1, "next_obs": [number + 1]} | more


def test_health_and_docs(server):
    assert server.request("GET", "/healthz").json() == {"status": "ok"}
    assert b"openapi.json" in server.request("GET", "/docs").body
    spec = server.request("GET", "/openapi.json").json()
    for path, methods in spec["paths"].items():
        for method, operation in methods.items():
            described = json.dumps([operation["responses"]["200"], operation.get("requestBody")])
            names = [part.split('"')[0] for part in described.split("#/components/schemas/")[1:]]
            described += json.dumps([spec["components"]["schemas"][name] for name in names])
            assert "example" in described, (method, path)


def test_settings_and_dropping(server):
    fields = {"image": {"dtype": "uint8", "shape": [64, 64, 3]}}
    info = server.request("PUT", D, {"max_steps": 1000, "fields": fields}).json()
    assert (info["max_steps"], info["fields"]["image"]["role"]) == (1000, "observation")
    assert server.request("PUT", D).json() == server.request("GET", D).json() == info
    assert server.request("GET", "/v1/datasets").json() == {"datasets": [info]}
    assert server.request("DELETE", D).status == 200
    assert server.request("GET", D).json()["error"]["code"] == "not_found"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_people_save_it(server, encoding):
    body = '{\r\n"max_steps": 1e6,\r\n"max_bytes": null}\r\n'.encode(encoding)
    reply = server.request("PUT", D, body, {"Content-Type": "application/x-www-form-urlencoded"})
    assert reply.json()["max_steps"] == 1_000_000


def test_offsets_make_retries_safe(server):
    def post(query, *xs):
        return server.request("POST", f"{E}/rows?{query}", {"rows": [{"x": x} for x in xs]})

    assert post("offset=0", 0, 1).json()["stored"] == 2
    assert post("offset=0", 0, 1).json()["stored"] == 0
    assert post("offset=1", 1, 2).json()["stored"] == 1
    for reply in (post("offset=4", 4), post("offset=2", 9, 3), post("offset=1&end=true", 1)):
        assert (reply.status, reply.json()["error"]["rows"]) == (409, 3)
    assert post("", 3).json()["rows"] == 4
    for _ in range(2):
        assert post("offset=4&end=true").json()["running"] is False
    assert server.request("POST", f"{E}/rows?end=true").status == 200
    assert (post("offset=4", 4).status, post("offset=3", 3).status) == (409, 200)
    assert read(server)["x"] == [0, 1, 2, 3]


def test_json_numbers(server):
    server.request("PUT", D, {"fields": {"n": {"dtype": "int64", "role": "extra"}}})
    specials = ["NaN", "Infinity", "-Infinity", 0.5]
    body = [
        {"x": [1, 2, 3, 4], "n": 2**53 + 1, "reward": 0},
        {"x": specials, "n": 2.0, "reward": 0.5},
    ]
    assert server.request("POST", f"{E}/rows", {"rows": body}).status == 200
    assert read(server, "&fields=x,n&fields=reward") == {
        "x": [[1, 2, 3, 4], specials],
        "n": [2**53 + 1, 2],
        "reward": [0, 0.5],
    }
    assert server.request("GET", D).json()["fields"]["x"]["dtype"] == "float32"
    for x in ([2**24 + 1, 0, 0, 0], [2**24 + 1, 0.5, 0, 0], [10**30, 0, 0, 0], [1e39, 0, 0, 0]):
        reply = server.request("POST", f"{E}/rows", {"rows": [{"x": x, "n": 0, "reward": 0}]})
        assert (reply.status, "'x'" in reply.message) == (400, True)


@pytest.mark.parametrize(
    "encode",
    [safetensors.numpy.save, npz, lambda arrays: npz(arrays, np.savez_compressed)],
    ids=["safetensors", "npz", "compressed npz"],
)
def test_binary_columns_in_and_standard_files_out(server, encode):
    assert server.request("POST", f"{E}/rows?offset=0&end=true", encode(rows(1, 200))).status == 200
    assert_episode(safetensors.numpy.load(server.request("GET", f"{E}/rows").body), 1, 200)
    with np.load(
        io.BytesIO(server.request("GET", f"{E}/rows?format=npz&start=5&stop=9").body)
    ) as file:
        assert_episode(dict(file), 1, 9, 5)


def test_bfloat16_and_fortran_order(server):
    body = safetensors.torch.save({"x": torch.tensor([[1.5, -2], [3, 4]], dtype=torch.bfloat16)})
    server.request("POST", f"{E}/rows", body)
    server.request("POST", f"{E}/rows", npz({"x": np.asfortranarray([[5, 6], [7, 8]], ">f4")}))
    assert read(server)["x"] == [[1.5, -2], [3, 4], [5, 6], [7, 8]]


@pytest.mark.parametrize("mode", ["stitch", "pad"])
def test_sample_in_each_format_equals_the_clients(server, mode):
    with connect(server.url) as client:
        client.dataset("train").add_episode(rows(1, 30))
        expected = client.dataset("train").sample(3, 20, seed=4, index=1, mode=mode)
    body = {"batch_size": 3, "length": 20, "seed": 4, "index": 1, "mode": mode}
    assert_same(safetensors.numpy.load(server.request("POST", f"{D}/sample", body).body), expected)
    with np.load(io.BytesIO(server.request("POST", f"{D}/sample?format=npz", body).body)) as file:
        assert_same(dict(file), expected)
    as_json = server.request("POST", f"{D}/sample?format=json", body).json()
    assert as_json == {name: array.tolist() for name, array in expected.items()}


@pytest.mark.parametrize("flag", ["terminated", "truncated"])
def test_transitions_are_aligned_into_rows(server, flag):
    def post(query, *transitions):
        return server.request("POST", f"{E}/transitions?{query}", {"transitions": transitions})

    assert post("offset=0", step(0), step(1)).json()["rows"] == 3
    assert post("offset=1", step(1), step(2)).json()["stored"] == 1
    assert post("offset=3", step(7)).status == 409
    assert post("offset=5", step(5)).status == 409
    assert post("", step(3, **{flag: True})).json()["running"] is False
    assert post("offset=3", step(3, **{flag: True})).json()["stored"] == 0
    assert read(server) == {
        "obs": [[0], [1], [2], [3], [4]],
        "action": [0, 10, 11, 12, 13],
        "reward": [0, 1, 1, 1, 1],
        "is_first": [True, False, False, False, False],
        "is_last": [False, False, False, False, True],
        "is_terminal": [False, False, False, False, flag == "terminated"],
    }


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", f"{E}/transitions", {"transitions": [step(0, done=True)]}, 400, "ambiguous"),
        ("POST", f"{E}/transitions", {"transitions": [step(0), step(5)]}, 400, "next_obs"),
        (
            "POST",
            f"{E}/transitions",
            {"transitions": [step(0, truncated=True), step(1)]},
            400,
            "more follow",
        ),
        ("POST", f"{E}/transitions", {"transitions": [{"obs": 1}]}, 400, "'action'"),
        ("POST", f"{E}/rows", {"rows": [step(0)]}, 400, "/transitions"),
        ("POST", f"{E}/rows", {"rows": [{"x": 1}, {"x": None}]}, 400, "'x'"),
        (
            "POST",
            f"{E}/rows",
            {"rows": [{"x": [1]}, {"x": [1]}, {"x": [1, 2]}]},
            400,
            "'x' has the wrong shape",
        ),
        ("POST", f"{E}/rows", {"rows": [{"x": [[1], 2]}]}, 400, "'x'"),
        ("POST", f"{E}/rows", '{"rows": [{"x": 1, "x": 2}]}', 400, "twice"),
        ("POST", f"{E}/rows", '{"rows": [', 400, "not valid JSON"),
        ("POST", f"{E}/rows", {"row": []}, 400, "rows"),
        ("POST", f"{E}/rows", npz({"x": np.array([{}], object)}), 400, "pickled"),
        ("POST", f"{E}/rows", npz(rows(1, 3))[:-30], 400, "cut off"),
        ("POST", f"{E}/rows", safetensors.numpy.save(rows(1, 3))[:-1], 400, "cut off"),
        ("POST", f"{E}/rows?ofset=0", {"rows": [{"x": 1}]}, 400, "ofset"),
        ("POST", f"{E}/rows?offset=-1", {"rows": [{"x": 1}]}, 400, "offset"),
        ("POST", f"{E}/rows?offset=1", {"rows": [{"x": 1}]}, 409, "has 0 rows"),
        ("POST", f"{E}/rows", None, 400, "no rows"),
        ("POST", f"{E}/rows?end=true", None, 404, "no episode"),
        ("POST", f"{D}/episodes/a%2Fb/rows", {"rows": [{"x": 1}]}, 400, "'/'"),
        ("POST", f"{D}/episodes/../rows", {"rows": [{"x": 1}]}, 400, "'..'"),
        ("POST", f"{D}/episodes//rows", {"rows": [{"x": 1}]}, 404, "no route"),
        ("POST", f"{D}/sample", {"batch_size": 1, "length": 1, "timeout": 0.05}, 408, "no dataset"),
        ("POST", f"{D}/sample", {"batch_size": True, "length": 1}, 400, "batch_size"),
        ("POST", f"{D}/sample", {"batch_size": 10**9, "length": 64}, 413, "batch_size"),
        ("PUT", D, {"max_step": 10}, 400, "max_step"),
        ("PUT", "/v1/datasets/..", {}, 400, "'..'"),
        ("PATCH", D, {}, 405, "no route"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_in_words_and_stores_nothing(
    server, method, path, body, status, words
):
    reply = server.request(method, path, body)
    assert reply.status == status
    assert words in reply.message
    assert server.request("GET", "/v1/datasets").json() == {"datasets": []}


def test_listing_filters_sorts_and_pages(server):
    scores = [3, 1, 1, "NaN", 1e20, -2]
    for number, score in enumerate(scores):
        body = {"rows": [{"reward": 0}] * (6 - number) + [{"reward": score}]}
        query = f"end={number != 2}&tag=all&tag=n{number % 2}"
        server.request("POST", f"{D}/episodes/{number}/rows?{query}", body)

    def ids(query):
        found, cursor = "", ""
        while cursor is not None:
            page = server.request("GET", f"{D}/episodes?limit=1&{query}&cursor={cursor}").json()
            found += "".join(summary["id"] for summary in page["episodes"])
            cursor = page["next"]
        return found

    assert (ids("sort=time"), ids("order=desc"), ids("sort=length")) == (
        "012345",
        "543210",
        "543210",
    )
    assert (ids("sort=score"), ids("sort=score&order=desc")) == ("351204", "402153")
    assert (ids("min_score=1&max_score=3"), ids("min_length=4&max_length=5")) == ("012", "23")
    assert (ids("running=true"), ids("tag=all&tag=n1"), ids("tag=no")) == ("2", "135", "")
    started = server.request("GET", f"{D}/episodes/3").json()["started"]
    assert (ids(f"since={started}"), ids(f"until={started}")) == ("345", "0123")
    assert server.request("GET", f"{D}/episodes?cursor=nonsense").status == 400
    assert server.request("DELETE", f"{D}/episodes/3").status == 200
    assert server.request("GET", f"{D}/episodes/3").status == 404
