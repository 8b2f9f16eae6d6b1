"""Our own parsers on mangled input: the right data or their one error, and nothing else."""

import contextlib
import io
import json

import numpy as np
import safetensors.numpy
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from replaysvc.api.bodies import parse_rows
from replaysvc.engine.call import Call
from replaysvc.engine.limits import Limits
from replaysvc.engine.service import Service
from replaysvc.storage.journal import Gap, Journal, Position
from replaysvc.storage.zarr_array import ArrayLayout, ZarrArray, encode_array
from replaysvc_client import Conflict, InvalidInput, NotFound
from replaysvc_core import requests
from replaysvc_core.arrays import DTYPES
from replaysvc_core.identity import DatasetRef
from replaysvc_core.messages import Message, decode_message, encode_message
from replaysvc_core.npz import read_npz
from replaysvc_core.schema import Schema
from replaysvc_core.upload import Run, Runs, Upload, compressed, table_from_columns
from replaysvc_core.wire import from_message, to_message
from support.cells import assert_same, rows
from support.disk import ROOT, Disk, open_on

many = settings(max_examples=3 * settings.default.max_examples)
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(-2, 5), st.integers(), st.floats(), st.text(max_size=3),
    st.sampled_from(["NaN", "image", "uint8", "F32", 2**63, 2**40, 10**400]),
)  # fmt: skip
JSON = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=6,
)


@st.composite
def mangled(draw, data):
    result = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(data)))
        cut = draw(st.sampled_from([0, 1, 1, 4, 8, 100, len(data)]))
        result[at : at + cut] = draw(
            st.binary(max_size=8) | st.binary(min_size=min(cut, 8), max_size=8)
        )
    return bytes(result)


@st.composite
def with_one_value_replaced(draw, value):
    if isinstance(value, (list, dict)) and value and draw(st.integers(0, 9)):
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy = value.copy()
        copy[key] = draw(with_one_value_replaced(value[key]))
        return copy
    return draw(JSON)


def journal_bytes():
    disk = Disk()
    disk.ensure_directory(ROOT)
    journal = Journal(disk, ROOT, Position())
    for number in range(4):
        journal.append([Message({"n": number}, {"x": np.full(5, number)})])
    return disk.read(ROOT / "00000000-0.log")


def replay(content):
    disk = Disk()
    disk.ensure_directory(ROOT)
    disk.write_file(ROOT / "00000000-0.log", [content])
    return list(Journal(disk, ROOT, Position()).replay())


JOURNAL = journal_bytes()
FRAME = b"".join(encode_message(Message({"a": 1}, rows(1, 3, image=None))))
LAYOUT, COLUMN = (
    ArrayLayout("x", "int32", (70, 3), 16),
    np.arange(210, dtype=np.int32).reshape(70, 3),
)
PARTS, CHECKSUMS = encode_array(LAYOUT, [COLUMN])
SHARD = b"".join(PARTS)
RUNS = Runs.of([Run("e", 0, 0, 3, True, (0, 2), ["t"])])
UPLOAD = to_message(
    requests.Append(compressed(Upload([table_from_columns(rows(1, 3))], RUNS, ["f"])))
)


@many
@given(mangled(JOURNAL))
def test_journal(content):
    expected = 0
    for change in replay(content):
        if isinstance(change, Gap):
            expected = None
        else:
            number = change.header["n"]
            assert expected in (None, number)
            assert change.arrays["x"].tolist() == [number] * 5
            expected = number + 1


def test_every_flipped_bit_in_a_journal_is_reported_and_no_cut_is():
    for at in range(len(JOURNAL)):
        changes = replay(JOURNAL[:at] + bytes([JOURNAL[at] ^ 1 << at % 8]) + JOURNAL[at + 1 :])
        assert [isinstance(change, Gap) for change in changes].count(True) == 1
        assert len(changes) == 4
        assert [change.header["n"] for change in replay(JOURNAL[:at])] == [
            *range(4 * at // len(JOURNAL))
        ]


@many
@given(mangled(SHARD))
@example(b"".join([PARTS[0], PARTS[3], PARTS[2], PARTS[1], *PARTS[4:]]))
@example(b"".join(encode_array(LAYOUT, [COLUMN + 1])[0]))
def test_shard(content):
    disk = Disk()
    disk.ensure_directory(ROOT / "x")
    disk.write_file(ROOT / LAYOUT.shard, [content])
    array, sound = ZarrArray(disk, ROOT, LAYOUT, CHECKSUMS).read()
    assert np.array_equal(array[sound], COLUMN[sound])
    assert sound.all() == content.startswith(SHARD)


@given(
    st.dictionaries(
        st.text(max_size=4),
        arrays.arrays(
            st.sampled_from(list(DTYPES.values())),
            arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
        ),
        max_size=4,
    )
)
def test_frames_are_what_safetensors_reads_and_writes(columns):
    assert_same(
        safetensors.numpy.load(b"".join(encode_message(Message({"a": 1}, columns)))), columns
    )
    assert_same(decode_message(safetensors.numpy.save(columns)).arrays, columns)


@many
@given(mangled(FRAME) | st.binary())
def test_frame_bytes(content):
    with contextlib.suppress(InvalidInput):
        assert sum(array.nbytes for array in decode_message(content).arrays.values()) <= len(
            content
        )


@many
@given(with_one_value_replaced(json.loads(FRAME[8 : 8 + int.from_bytes(FRAME[:8], "little")])))
def test_frame_header(header):
    text, data = json.dumps(header).encode(), FRAME[8 + int.from_bytes(FRAME[:8], "little") :]
    with contextlib.suppress(InvalidInput):
        decoded = decode_message(len(text).to_bytes(8, "little") + text + data)
        assert sum(array.nbytes for array in decoded.arrays.values()) == len(data)


@many
@given(with_one_value_replaced(json.loads(json.dumps(UPLOAD.header))))
def test_upload_header(header):
    disk = Disk()
    store, client = open_on(disk)
    try:
        request = from_message(requests.Append, Message(header, UPLOAD.arrays))
        Service(store).serve(Call(DatasetRef("train")), request)
    except (InvalidInput, Conflict, NotFound):
        assert client.datasets() == []
    else:
        client.close()
        assert open_on(disk)[1].dataset("train").info().rows == 3


def npz_bytes():
    buffer = io.BytesIO()
    np.savez_compressed(buffer, x=COLUMN[:4])
    return buffer.getvalue()


@many
@given(mangled(npz_bytes()))
def test_npz(content):
    with contextlib.suppress(InvalidInput):
        for array in read_npz(io.BytesIO(content), lambda fields, size: None).values():
            assert np.array_equal(array, COLUMN[:4])


@many
@given(st.lists(st.dictionaries(st.sampled_from(["x", "reward", "is_last"]), JSON), max_size=3))
def test_json_rows(given_rows):
    with contextlib.suppress(InvalidInput):
        tables = parse_rows(
            json.dumps({"rows": given_rows}).encode(), Schema(), Limits(), lambda _: None
        )
        assert sum(table.rows for table in tables) == len(given_rows)
