"""The client of replaysvc: write episodes, query them, and stream batches."""

from replaysvc_client._client import Client, connect
from replaysvc_client._dataset import Dataset
from replaysvc_client._episodes import Episodes
from replaysvc_client._mixture import Mixture
from replaysvc_client._read.stream import Stream
from replaysvc_client._readable import View
from replaysvc_client._write.writer import Writer
from replaysvc_core.errors import (
    AccessDenied,
    Conflict,
    InvalidInput,
    NotFound,
    ProtocolMismatch,
    ReplayError,
    SampleTimeout,
    SchemaError,
    StorageError,
    StorageFull,
    StoreLocked,
    TooLarge,
    Unreachable,
)
from replaysvc_core.fields import Field
from replaysvc_core.info import DatasetInfo, EpisodeInfo, SnapshotInfo
from replaysvc_core.problems import Problem
from replaysvc_core.statistics import FieldStatistics

__all__ = [
    "AccessDenied",
    "Client",
    "Conflict",
    "Dataset",
    "DatasetInfo",
    "EpisodeInfo",
    "Episodes",
    "Field",
    "FieldStatistics",
    "InvalidInput",
    "Mixture",
    "NotFound",
    "Problem",
    "ProtocolMismatch",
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
    "View",
    "Writer",
    "connect",
]
