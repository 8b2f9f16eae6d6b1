"""The client of replaysvc: write episodes, query them, and stream batches."""

from ._client import Client, connect
from ._dataset import Dataset
from ._fields import Field
from ._mixture import Mixture
from ._records import DatasetInfo, EpisodeInfo, FieldStatistics, SnapshotInfo
from ._stream import Stream
from ._writer import Writer
from .errors import (
    AccessDenied,
    Conflict,
    InvalidInput,
    NotFound,
    ReplayError,
    SampleTimeout,
    SchemaError,
    StorageError,
    StorageFull,
    StoreLocked,
    TooLarge,
    Unreachable,
)

__all__ = [
    "AccessDenied",
    "Client",
    "Conflict",
    "Dataset",
    "DatasetInfo",
    "EpisodeInfo",
    "Field",
    "FieldStatistics",
    "InvalidInput",
    "Mixture",
    "NotFound",
    "ReplayError",
    "SampleTimeout",
    "SchemaError",
    "SnapshotInfo",
    "StorageError",
    "StorageFull",
    "StoreLocked",
    "Stream",
    "TooLarge",
    "Unreachable",
    "Writer",
    "connect",
]
