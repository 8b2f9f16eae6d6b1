"""The compiled kernel against its numpy twin, and both against bad indices."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from replaysvc_core.kernel.build import compile_into
from replaysvc_core.kernel.compiled import Compiled
from replaysvc_core.kernel.fallback import Kernel
from replaysvc_core.kernel.layouts import ZEROS, BlockTable, BlockTables, Layouts, address

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
not_nested = pytest.mark.skipif("SANITIZED_KERNEL" in os.environ, reason="inside the sanitized run")
each_seed = pytest.mark.parametrize("seed", range(6))


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    library = os.environ.get("SANITIZED_KERNEL")
    flags = "-Wall", "-Wextra", "-Werror"
    return Kernel(), Compiled(Path(library or compile_into(tmp_path_factory.mktemp("c"), *flags)))


def columns(random, sizes):
    """Three sources of each field. The last has one row, which stands for any."""
    arrays = [
        [random.integers(256, size=(n, s), dtype=np.uint8) for n in (50, 7, 1)] for s in sizes
    ]
    addresses = [[list(map(address, a)) for a in arrays], [[s, s, 0] for s in sizes]]
    return arrays, Layouts(np.array(addresses), np.array([50, 7, 99]))


@each_seed
def test_gather(kernels, seed):
    random = np.random.default_rng(seed)
    sizes = [0, 1, 4, 8, *random.integers(1, 700, 3).tolist()]
    arrays, layouts = columns(random, sizes)
    source = random.integers(3, size=seed * 9)
    start = random.integers(layouts.limits[source] + 1)
    count = random.integers(layouts.limits[source] - start + 1)
    for kernel in kernels:
        outs = [np.empty((count.sum(), size), np.uint8) for size in sizes]
        kernel.gather(layouts, source, start, count, outs)
        for out, field in zip(outs, arrays, strict=True):
            stretches = zip(source, start, count, strict=True)
            rows = [field[s][row * (s < 2)] for s, at, n in stretches for row in range(at, at + n)]
            assert out.tobytes() == b"".join(map(bytes, rows))


@pytest.mark.parametrize(
    "stretch",
    [
        (3, 0, 2),
        (-1, 0, 2),
        (1, 6, 2),
        (1, -1, 2),
        (0, 2**63 - 1, 2),
        (0, 0, 3),
        (0, 0, 1),
        (0, 0, -2),
    ],
)
def test_a_gather_outside_its_sources_or_its_output_raises(kernels, stretch):
    _arrays, layouts = columns(np.random.default_rng(0), [4])
    for kernel in kernels:
        with pytest.raises(IndexError):
            kernel.gather(layouts, *np.array([stretch]).T, [np.empty((2, 4), np.uint8)])


def table_of(kernel, frames, group_rows):
    padded = np.pad(frames, [(0, 0), (0, -frames.shape[1] % 32)])
    groups = np.split(padded, range(group_rows, len(frames), group_rows))
    indices, blocks = zip(*(kernel.encode(group.reshape(-1, 32)) for group in groups), strict=True)
    index, starts = np.concatenate(indices), np.cumsum([0, *map(len, blocks)])
    return BlockTable(index.reshape(len(frames), -1), starts, np.concatenate(blocks), group_rows)


@each_seed
def test_block_tables(kernels, seed):
    """With seeds 2 and 3 the output is large enough to go past the processor's cache."""
    random, size = np.random.default_rng(seed), (1, 33, 7056, 12288, 64, 1031)[seed % 6]
    frames = [(random.random((n, size)) < 0.01).astype(np.uint8) * 200 for n in (70, 1)]
    tables, twins = ([table_of(kernel, some, 16) for some in frames] for kernel in kernels)
    for table, twin in zip(tables, twins, strict=True):
        assert np.array_equal(table.index, twin.index) and np.array_equal(table.blocks, twin.blocks)
    copies, expected = [(5, 0, 2), (ZEROS, 0, 3), (-3, 0, 1)], [np.full((2, size), 9)]
    expected += [np.zeros((3, size)), frames[1]]
    for first in random.integers(70, size=40).tolist():
        copies.append((-2, first, count := int(random.integers(71 - first))))
        expected.append(frames[0][first : first + count])
    for kernel in kernels:
        out = np.full((sum(map(len, expected)), size), 9, np.uint8)
        assert kernel.decode(BlockTables(tables), np.array(copies), out) == 1
        assert np.array_equal(out, np.concatenate(expected))


def test_a_full_group_of_distinct_blocks(kernels):
    blocks = np.random.default_rng(0).integers(256, size=(1 << 16, 32), dtype=np.uint8)
    for kernel in kernels:
        index, distinct = kernel.encode(blocks)
        assert np.array_equal(distinct[index], blocks)


@pytest.mark.parametrize(
    "copy",
    [(-3, 0, 2), (-2, 3, 2), (-2, -1, 2), (-2, 0, 1), (-2, 0, 3), (ZEROS, 0, 2**62), (-2, 2, 2)],
)
def test_a_decode_outside_its_tables_or_its_output_raises(kernels, copy):
    table = table_of(kernels[0], np.ones((4, 64), np.uint8), 2)
    table.index[3, 1] = 1
    for kernel in kernels:
        with pytest.raises(IndexError):
            kernel.decode(BlockTables([table]), np.array([copy]), np.empty((2, 64), np.uint8))


@each_seed
def test_search_and_draws(kernels, seed):
    random = np.random.default_rng(seed)
    rising = np.sort(random.integers(50, size=seed**2))
    points, keys = (
        random.integers(-2, 53, (3, 100 + seed)),
        random.integers(2**64, size=(seed, 2), dtype=np.uint64),
    )
    assert np.array_equal(*(kernel.search(rising, points) for kernel in kernels))
    assert np.array_equal(*(kernel.splitmix(keys, 2**61 + seed, seed) for kernel in kernels))


@not_nested
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")
def test_these_tests_under_sanitizers(tmp_path):
    library = compile_into(
        tmp_path, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    )
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {
        "SANITIZED_KERNEL": str(library),
        "LD_PRELOAD": runtime,
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-s",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        __file__,
    ]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@not_nested
def test_without_the_kernel_the_batches_are_the_same(tmp_path):
    code = """import hashlib, sys, replaysvc
from support.cells import rows
with replaysvc.open(sys.argv[1]) as client:
    data = client.dataset("d")
    for number in range(9):
        data.add_episode(rows(number, 9 * number + 1), id=str(number))
    batch = data.sample(300, 20, seed=0, context=2, offsets={"obs": [3, 0]})
    print(hashlib.sha256(b"".join(a.tobytes() for a in batch.values())).hexdigest())
from replaysvc.cli import main
main(["--version"])"""
    settings = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    default, in_numpy = (
        subprocess.check_output(
            [sys.executable, "-c", code, tmp_path],
            env=settings | {"REPLAYSVC_KERNEL": kernel},
            text=True,
        ).splitlines()
        for kernel in ("", "numpy")
    )
    assert default[0] == in_numpy[0]
    assert in_numpy[1].endswith("(numpy kernel)")
