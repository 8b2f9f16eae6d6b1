"""Every kind of stream in a distributed job, and the state of a stream of transitions."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from replaysvc_client import InvalidInput, Mixture, ReplayError, connect
from replaysvc_client.torch import BatchStream, TransitionStream
from replaysvc_client.transitions import stream_transitions

STREAMS = [
    lambda data, **options: data.stream(8, 2, **options),
    lambda data, **options: Mixture({data: 1}).stream(8, 2, **options),
    lambda data, **options: BatchStream(data, 8, 2, **options),
    lambda data, **options: stream_transitions(data, 8, goal="obs", **options),
    lambda data, **options: TransitionStream(data, 8, **options),
]


@pytest.fixture
def filled(client):
    data, rows = client.dataset("train", fields={"cost": {"dtype": "f4", "optional": True}}), 500
    columns = dict.fromkeys(("obs", "action", "reward", "cost"), np.arange(rows, dtype="f4"))
    data.add_episode(columns | {"sample/set/cost": np.arange(rows) % 3 > 0})
    return data


def take(stream):
    batches = itertools.islice(stream, 3)
    return [batch[key].tolist() for batch in batches for key in ("obs", "goal") if key in batch]


def rank_main(rank, url, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=2)
    data, found = connect(url).dataset("train"), []
    for make, options in itertools.product(STREAMS, ({}, {"seed": 0})):
        if rank == 0:
            data.stream(3, 3).close()
        with make(data, **options) as stream, make(data) as resumed:
            take(stream)
            state = [stream.state_dict()]
            torch.distributed.broadcast_object_list(state)
            resumed.load_state_dict(state[0])
            found.append((take(stream), take(resumed)))
    print(json.dumps(found))


def test_ranks_get_their_own_data_and_resume_from_one_state(filled, server, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    commands = ([sys.executable, __file__, rank, server.url, tmp_path] for rank in "01")
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        found = [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for (due, resumed), (other_due, other_resumed) in zip(*found, strict=True):
        assert due == resumed != other_resumed == other_due
    assert len({str(due) for due, _ in found[0][::2]}) == len(STREAMS)


def test_fresh_windows_go_to_one_rank(filled, monkeypatch):
    for rank, fresh in ("0", 4), ("1", 0):
        monkeypatch.setenv("RANK", rank)
        with filled.stream(4, 2, online=True, prefetch=0, seed=0) as stream:
            filled.add_episode(dict.fromkeys(("obs", "action", "reward"), -np.ones(9, "f4")))
            assert (next(stream)["obs"][:, 0] < 0).sum() == fresh
            assert "online" in stream.state_dict()


def test_transitions_that_leave_some_out_have_other_fields_and_resume(filled):
    with stream_transitions(filled, 16, n_step=2, fields=["cost", "reward"]) as stream:
        batch, state = next(stream), stream.state_dict()
        assert (batch["cost"] == batch["obs"] + 1).all() and (batch["cost"] % 3).all()
        assert (batch["reward"] == batch["cost"]).all()
        due = take(stream)
        stream.load_state_dict(state)
        assert take(stream) == due
    with pytest.raises(ReplayError, match="closed"):
        next(stream)
    with pytest.raises(InvalidInput, match="key 'action'"):
        stream_transitions(filled, 16, fields=["action"])


def test_a_mixture_sends_each_update_to_its_own_dataset(client):
    fields = {"note": {"dtype": "f4", "mutable": True}}
    datasets = [client.dataset(name, fields=fields) for name in "ab"]
    for number, data in enumerate(datasets):
        data.add_episode({"obs": np.arange(1, 5, dtype="f4") + 10 * number})
    mixture = Mixture(dict.fromkeys(datasets, 1))
    batch = mixture.sample(64, 3, mode="pad", ids=True, seed=0)
    mixture.update(batch, priority=batch["obs"], fields={"note": -batch["obs"]})
    mixture.flush()
    for data in datasets:
        rows = data.episode(next(data.episodes()).id, fields=["obs", "note", "sample/priority"])
        assert rows["obs"].tolist() == rows["sample/priority"].tolist() == (-rows["note"]).tolist()
    with pytest.raises(InvalidInput, match="ids=True"):
        mixture.update(mixture.sample(2, 2), priority=1)


if __name__ == "__main__":
    rank_main(int(sys.argv[1]), *sys.argv[2:])
