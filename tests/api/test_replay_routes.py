"""Updates, selectors, statistics and snapshots, as a program without our client uses them."""

import json

import numpy as np
import pytest
import safetensors.numpy

D = "/v1/datasets/routes"


@pytest.fixture
def filled(server):
    server.request("PUT", D, {"fields": {"h": {"dtype": "float16", "shape": [2], "mutable": True}}})
    server.request("POST", f"{D}/episodes/e/rows?end=true", {"rows": [{"x": n} for n in range(4)]})
    return server


def sample(server, name=D, **options):
    body = {"batch_size": 1, "length": 2, "timeout": 0} | options
    return server.request("POST", f"{name}/sample?format=json", body).json()


def test_an_update_as_json_and_as_safetensors(filled):
    body = {
        "step_id": [[0, 1], [2, -1]],
        "priority": 0,
        "fields": {"h": np.ones((2, 2, 2)).tolist()},
    }
    text = json.dumps(body, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert filled.request("POST", f"{D}/update", text).json() == {"updated": 3, "skipped": 0}
    arrays = {"step_id": np.array([2]), "priority": np.array([0.5]), "fields/h": np.array([[7, 8]])}
    assert filled.request("POST", f"{D}/update", safetensors.numpy.save(arrays)).status == 200
    assert sample(filled, select={"priority": 1}, ids=True, context=1, fields=["h"]) == {
        "h": [[[1, 1], [7, 8], [0, 0]]],
        "is_first": [[False] * 3],
        "sample/set/h": [[True, True, False]],
        "sample/step_id": [[1, 2, 3]],
        "sample/weight": [pytest.approx(1 / 3)],
    }


@pytest.mark.parametrize(
    "body, message",
    [
        ({"step_id": [0], "priority": ["NaN"]}, "got nan"),
        ({"step_id": [0.5], "priority": 1}, "must be int64"),
        ({"step_id": [0, [1]], "priority": 1}, "rectangular"),
        ({"step_id": None, "priority": 1}, "step_id"),
        ({"step_id": [0], "priorities": [1]}, "priorities: is not a known key"),
        ({"step_id": [0], "fields": {"x": [1]}}, "not declared with mutable"),
        (safetensors.numpy.save({"step_id": np.array([0]), "h": np.ones(2)}), "fields/NAME"),
    ],
)
def test_a_bad_update_names_its_fault(filled, body, message):
    reply = filled.request("POST", f"{D}/update", body)
    assert (reply.status, message in reply.message) == (400, True), reply.message


def test_statistics(filled):
    expected = {"count": 4, "mean": 1.5, "std": 1.25**0.5, "min": 0, "max": 3}
    held, totals = (
        filled.request("GET", f"{D}/statistics{query}").json()["fields"]["x"]
        for query in ("", "?lifetime=true")
    )
    assert held == pytest.approx(expected | {"q01": 0.03, "q99": 2.97})
    assert totals == expected | {"q01": None, "q99": None}
    assert filled.request("GET", f"{D}/statistics?tag=none").json() == {"fields": {}}


def test_snapshots_and_forks_are_safe_to_repeat_with_a_key(filled):
    for method, path, body in (
        ("PUT", f"{D}/snapshots/a", {}),
        ("POST", f"{D}@a/fork", {"to": "b"}),
    ):
        replies = [filled.request(method, path, body | {"key": key}) for key in ("k", "k", None)]
        assert [reply.status for reply in replies] == [200, 200, 409]
        assert replies[0].json() == replies[1].json()
    assert sample(filled, f"{D}@a", seed=0) == sample(filled, "/v1/datasets/b", seed=0)
    assert filled.request("GET", f"{D}/snapshots").json()["snapshots"][0]["steps"] == 3
    assert filled.request("DELETE", f"{D}/snapshots/a").json() == {"deleted": "a"}
    assert filled.request("GET", f"{D}@a").status == 404


def test_an_erased_id_starts_anew_or_refuses_later_rows(server):
    def post(offset, value):
        rows = {"rows": [{"x": value}, {"x": value, "truncated": offset > 0}]}
        return server.request("POST", f"{D}/episodes/e/rows?offset={offset}", rows)

    post(0, 1)
    server.request("DELETE", f"{D}/episodes/e")
    refusal = post(2, 1)
    assert (refusal.status, "has been erased" in refusal.message) == (409, True)
    assert (post(0, 2).status, post(2, 3).status) == (200, 200)
    assert server.request("GET", f"{D}/episodes/e/rows?format=json").json()["x"] == [2, 2, 3, 3]
    assert not server.request("GET", f"{D}/episodes/e").json()["running"]
    for key in "ab":
        reply = server.request("PATCH", f"{D}/episodes/e/tags", {"tags": {key: 1}})
    assert reply.json() == {"tags": {"a": 1, "b": 1}}
