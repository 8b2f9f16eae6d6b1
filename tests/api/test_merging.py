"""Uploads that wait together are stored together, and each is still answered by itself."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replaysvc_client import Conflict, InvalidInput, SchemaError, connect
from replaysvc_core.requests import Append
from replaysvc_core.schema import Table
from replaysvc_core.small_uploads import pack_small, unpack_together
from replaysvc_core.upload import Link, Run, Runs, Upload, compressed, decompressed
from support.cells import assert_episode, one_row, rows
from support.server import Server


def upload_of(random, name):
    """Runs in any order over up to three tables, of which some are alike."""
    listed, parts = [], {}
    for number, kind in enumerate(random.integers(3, size=random.integers(1, 6)).tolist()):
        count, table = int(random.integers(1, 4)), [*parts, kind].index(kind)
        columns = rows(random.integers(99), count, image=(20, 20, 3) if kind == 2 else None)
        parts.setdefault(kind, []).append(Table(count, columns))
        listed.append(Run(f"{name}/{number}", 0, table, count, tags=[name] if number % 2 else None))
    runs = Runs.of([*listed, Run(f"{name}/end", 5, 0, 0, True)])
    runs.follows[0] = Link(name, 3)
    return Upload([Table.joined(some) for some in parts.values()], runs, [name], unique_ids=True)


def by_episode(upload):
    taken, found = [0] * len(upload.tables), {}
    for number, run in enumerate(upload.runs.to_list()):
        start, taken[run.table] = taken[run.table], taken[run.table] + run.rows
        columns = upload.tables[run.table].columns.items() if run.rows else ()
        values = {name: column[start : start + run.rows].tobytes() for name, column in columns}
        found[run.episode] = run.offset, run.end, run.tags, upload.runs.follows.get(number), values
    return found


@pytest.mark.parametrize("seed", range(30))
def test_a_merged_upload_has_each_run_with_its_own_rows(seed):
    random = np.random.default_rng(seed)
    uploads = [upload_of(random, str(number)) for number in range(1 + seed % 5)]
    merged = decompressed(unpack_together([pack_small(compressed(u)) for u in uploads]), int)
    assert by_episode(merged) == {k: v for upload in uploads for k, v in by_episode(upload).items()}
    assert merged.touch == [str(number) for number in range(len(uploads))]
    assert (np.diff(merged.runs.first_tick) >= 0).all()


@given(st.data())
def test_a_damaged_body_is_refused_or_takes_no_rows_of_another(data):
    damaged, sound = (
        upload_of(np.random.default_rng(seed), name) for seed, name in ((1, "a"), (1, "b"))
    )
    body = bytearray(pack_small(compressed(damaged)))
    at = data.draw(st.integers(-400, 99))
    body[at] = data.draw(st.integers(0, 255))
    try:
        merged = decompressed(unpack_together([body, pack_small(compressed(sound))]), int)
    except InvalidInput:
        return
    assert by_episode(merged).items() >= by_episode(sound).items()


def syncs(server):
    metrics = server.request("GET", "/metrics").body.decode()
    return float(re.search(r"replaysvc_fsync_seconds_count (\S+)", metrics)[1])


def test_waiting_uploads_share_records_and_a_bad_one_harms_no_other(tmp_path):
    def send(number, offset, **changes):
        table = Table(1, rows(number, offset + 1, offset) | changes)
        upload = Upload([table], Runs.of([Run(str(number), offset, 0, 1)]), unique_ids=True)
        data._channel.send(Append(upload, "soon"))

    def act(number):
        for offset in range(8):
            for _ in range(1 + (troubled and number == 0)):
                send(number + 16 * troubled, offset)
            if troubled and number == 1:
                with pytest.raises(Conflict):
                    send(17, offset + 5)
                with pytest.raises(SchemaError):
                    send(17, offset + 1, obs=np.zeros((1, 9)))

    with Server(tmp_path) as server, connect(server.url) as client, ThreadPoolExecutor(16) as pool:
        data = client.dataset("train")
        data.add_episode(rows(99, 2), id="99")
        for troubled in (False, True):
            before = syncs(server)
            list(pool.map(act, range(16)))
            assert troubled or syncs(server) - before < 16 * 8 / 3
        server.kill()
        server.start()
        for number in range(32):
            assert_episode(data.episode(str(number)), number, 8)


def test_a_reader_cannot_slip_an_upload_into_a_group(tmp_path):
    with (
        Server(tmp_path, "--token", "w", "--read-token", "r") as server,
        connect(server.url, "w") as client,
    ):
        data = client.dataset("train")
        with data.writer() as writer:
            writer.add(one_row(0, 0))
        body = pack_small(compressed(Upload([Table(2, rows(1, 2))], Runs.of([Run("x", 0, 0, 2)]))))
        headers = {"Replaysvc-Dataset": data._channel.identities()[0]}
        for token, status in (("w", 200), ("r", 403), ("w", 200), ("", 401)):
            headers["Authorization"] = f"Bearer {token}"
            assert (
                server.request("POST", "/python/1/datasets/train/append?now", body, headers).status
                == status
            )
