"""The folders of dreamerv3-torch and DreamerV2: one .npz file for each episode."""

import re
from pathlib import Path

import numpy as np

from replaysvc_client._arrays import Array, Columns
from replaysvc_client._fields import SCALARS
from replaysvc_client._npz import read_npz
from replaysvc_client._upload import table_from_columns
from replaysvc_client.errors import InvalidInput

# Written for some episodes and not for others.
OPTIONAL = ("logprob",)
# These tools' files would import without an error, and be wrong.
_OTHER_TOOLS = {
    "a DreamerV3 (JAX) chunk": r"\d{8}T\d{6}F\d+-\w{22}-\w{22}-\d+",
    "a DrQ-v2 episode": r"\d{8}T\d{6}_\d+_\d+",
    "a Crafter recording": r"\d{8}T\d{6}-ach\d+-len\d+",
}
_MAX_BYTES = 16 << 30


def episode_files(source: Path) -> list[Path]:
    """Oldest first: the names begin with the time."""
    if not source.exists():
        raise InvalidInput(f"{source} does not exist")
    files = [source] if source.is_file() else sorted(source.glob("[!.]*.npz"))
    if not files:
        folders = sorted({str(path.parent) for path in source.glob("*/*.npz")})
        hint = f"; these do: {', '.join(folders)}" if folders else ""
        raise InvalidInput(f"{source} holds no .npz files{hint}")
    return files


def read_episode(path: Path) -> Columns:
    for what, pattern in _OTHER_TOOLS.items():
        if re.fullmatch(pattern, path.stem):
            raise InvalidInput(f"this is {what}, and only dreamerv3-torch's layout can be imported")
    table = table_from_columns(read_npz(path, _check_size))
    columns = {name: _tidy(name, column) for name, column in table.columns.items()}
    if not table.rows:
        raise InvalidInput("it holds no rows")
    if "terminals" in columns or "next_observations" in columns:
        raise InvalidInput(
            "it holds transitions, and only dreamerv3-torch's layout can be imported"
        )
    if "is_terminal" not in columns:
        discount = columns.get("discount", np.ones(table.rows))
        columns["is_terminal"] = (discount == 0) & (np.arange(table.rows) > 0)
    columns.setdefault("is_last", np.arange(table.rows) == table.rows - 1)
    return columns


def _tidy(name: str, column: Array) -> Array:
    if name in (*SCALARS, "discount") and column.shape[1:] == (1,):
        return column[:, 0]
    pixels = column.dtype == np.uint8 and column.ndim == 4
    if pixels and column.shape[1] in (1, 3, 4) and min(column.shape[2:]) >= 16:
        return column.transpose(0, 2, 3, 1)
    return column


def _check_size(fields: int, size: int) -> None:
    if size > _MAX_BYTES:
        raise InvalidInput(f"its arrays would take {size:,} bytes, too many for one episode")
