"""What a dataset, a view and a listing are like at a prompt."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest

from replaysvc_client import connect
from replaysvc_client.torch import BatchStream, TransitionStream, Windows
from replaysvc_client.transitions import stream_transitions


@pytest.fixture
def three(data):
    for number in range(3):
        arrays = {"<b>": np.zeros((number + 2, 4), np.float32), "log/fell": np.ones(number + 2)}
        data.add_episode(arrays, f"e{number}", {"task": number, "note": "<script>"})
    return data


def test_they_print_their_size_and_fields_and_keep_text_as_text(three):
    view = three.view(tags={"task": [1, 2], "note": "<script>"})
    for shown, size in (
        (three, "6 steps in 3"),
        (three.info(), "6 steps in 3"),
        (view, "5 steps in 2"),
    ):
        assert f"{size} episodes" in str(shown)
        assert "float32 [4]" in str(shown)
        assert "<td" in shown._repr_html_() and "&lt;b&gt;" in shown._repr_html_()
    assert "task=1 or task=2" in repr(view)
    assert all("<script" not in shown._repr_html_() for shown in (view, view.episodes()))


def test_showing_a_missing_dataset_or_server_says_so(server):
    with connect(server.url) as client:
        view = client.dataset("none").view(split="valid")
        assert "no dataset 'none'" in str(view)
        assert repr(pickle.loads(pickle.dumps(view))) == repr(view)
    with connect("http://127.0.0.1:1") as client:
        assert "127.0.0.1:1" in client.dataset("none")._repr_html_()


def test_episodes_are_counted_indexed_and_made_a_frame(three):
    episodes = three.episodes()
    assert (len(episodes), episodes[-1].id, len(episodes[:2])) == (3, "e2", 2)
    assert len(three.episode(episodes[1])["<b>"]) == 3
    assert pd.DataFrame(episodes)["steps"].tolist() == [1, 2, 3]
    frame = episodes.to_pandas()
    assert (frame["tags/task"].tolist(), frame["log/fell"].tolist()) == ([0, 1, 2], [2, 3, 4])
    assert three.episodes(min_length=9).to_pandas()["id"].empty
    begun = three.episodes()
    assert [next(begun).id, *(episode.id for episode in begun)] == ["e0", "e1", "e2"]


@pytest.mark.parametrize("made", [BatchStream, TransitionStream, Windows, stream_transitions])
def test_every_stream_lists_its_options(made):
    options = inspect.signature(made).parameters
    assert {"tags", "where", "pad_to"} <= options.keys()
    assert not any(option.kind is option.VAR_KEYWORD for option in options.values())
