"""Policy weights that travel through the store."""

import numpy as np
import pytest
import safetensors.numpy
import torch

import replaysvc
from replaysvc.cli import main
from replaysvc_client import InvalidInput, StorageError
from support.cells import assert_same
from support.disk import Crash, Disk, open_on


def test_versions_rise_and_survive_a_restart(store):
    data = store.client.dataset("train")
    assert (data.get_weights(), store.client.datasets()) == (None, [])
    layer = torch.nn.Linear(3, 2)
    assert [data.put_weights(layer.state_dict()) for _ in range(3)] == [1, 2, 3]
    assert data.put_weights({"step": np.int64(7)}, name="Other one") == 1
    data = store.restart().dataset("train")
    version, arrays = data.get_weights(newer_than=2)
    assert version == 3
    assert_same(arrays, {name: tensor.numpy() for name, tensor in layer.state_dict().items()})
    assert arrays["bias"].flags.writeable
    assert data.get_weights(newer_than=3) is None
    assert data.get_weights("Other one")[1]["step"] == 7
    assert data.put_weights({"x": [1.0]}) == 4
    assert len(list(store.directory.glob("datasets/train/weights/policy/*"))) == 1


@pytest.mark.parametrize(
    ("arrays", "name"), [({}, "policy"), ({"x": "text"}, "policy"), ({"x": 1}, "..")]
)
def test_bad_weights_are_refused(client, data, arrays, name):
    with pytest.raises(InvalidInput):
        data.put_weights(arrays, name)
    assert client.datasets() == []


def test_the_route_takes_and_gives_plain_safetensors(server):
    path, arrays = "/v1/datasets/train/weights/policy", {"w": np.eye(2, dtype=np.float32)}
    assert server.request("PUT", path, safetensors.numpy.save(arrays)).json() == {"version": 1}
    reply = server.request("GET", path)
    assert_same(safetensors.numpy.load(reply.body), arrays)
    assert (reply.headers["ETag"], server.request("GET", f"{path}?newer_than=1").status) == (
        '"1"',
        204,
    )


def test_a_crash_leaves_the_old_version_or_the_new():
    for calls in range(100):
        disk = Disk()
        data = open_on(disk)[1].dataset("train")
        data.put_weights({"x": np.full(9000, 1)})
        at = len(disk.calls) + calls
        disk.fault = lambda number, call, at=at: "crash" if number == at else None
        try:
            acknowledged = data.put_weights({"x": np.full(9000, 2)})
        except Crash:
            acknowledged = 1
        version, arrays = open_on(disk.after_power_loss(calls))[1].dataset("train").get_weights()
        assert version >= acknowledged
        assert (arrays["x"] == version).all()
        if acknowledged == 2:
            break
    assert 5 < calls < 99


def test_damaged_weights_are_never_served(tmp_path):
    with replaysvc.open(tmp_path) as client:
        client.dataset("train").put_weights({"x": np.zeros(100)})
        path = tmp_path / "datasets/train/weights/policy/1"
        path.write_bytes(path.read_bytes()[:-20] + bytes(range(20)))
        with pytest.raises(StorageError, match="damaged"):
            client.dataset("train").get_weights()
    assert [main(["check", "--store", str(tmp_path), *flags]) for flags in ([], ["--repair"])] == [
        1,
        0,
    ]
