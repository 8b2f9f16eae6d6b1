"""What the trainers' adapters share: one life cycle, and batches for trainers without masks."""

from replaysvc_client._adapters.adapter import Adapter, require_version
from replaysvc_client._adapters.batches import Arrays, WholeBatches, cache_fields, tensor_fields
from replaysvc_client._adapters.connection import Connection, Path, new_name

__all__ = [
    "Adapter",
    "Arrays",
    "Connection",
    "Path",
    "WholeBatches",
    "cache_fields",
    "new_name",
    "require_version",
    "tensor_fields",
]
