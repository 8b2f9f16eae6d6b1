"""All that a page polls for, by which it learns that what it shows has changed or gone."""

import hashlib
import json
import time

from replaysvc.api.viewer import batches, episodes
from replaysvc.api.viewer.pictures import picture_layout
from replaysvc.api.viewer.queries import StatusQuery
from replaysvc.engine.dataset import OpenDataset
from replaysvc.engine.snapshots import SEPARATOR
from replaysvc.engine.state.mutable import COLUMN
from replaysvc.engine.store import OpenStore
from replaysvc_core.errors import NotFound
from replaysvc_core.info import DatasetInfo
from replaysvc_core.messages import Json
from replaysvc_core.wire import to_json


def status(store: OpenStore, query: StatusQuery) -> Json:
    """`datasets` lacks one that does not exist. `clock` is for working out rates."""
    found: Json = {"clock": time.monotonic(), "broken": list(store.broken.copy().values())}
    if query.dataset is None:
        return found | {"datasets": [_activity(each, each.info()) for each in store.datasets()]}
    try:
        dataset = store.get(query.dataset)
    except NotFound:
        return found | {"datasets": []}
    catalog, info = dataset.catalog, dataset.info()
    layouts = {
        name: layout._asdict()
        for name, field in info.fields.items()
        if (layout := picture_layout(field))
    }
    about = json.dumps(info.about, indent=2, ensure_ascii=False) if info.about else ""
    digest = hashlib.sha256(about.encode(errors="replace")).hexdigest()
    details = {
        "pictures": layouts,
        "prioritized": COLUMN in catalog.marks.columns,
        "about_digest": digest,
        # As text, whose numbers keep their digits. It may be large, so it is sent only once.
        "about": None if digest == query.about_digest else about,
        "snapshot_of": dataset.name.rpartition(SEPARATOR)[0] if dataset.is_snapshot else None,
        "learners": batches.learners(dataset),
    }
    if query.episode is not None:
        found["episode"] = episodes.one_episode(catalog, query.episode)
        found["erased"] = catalog.tombstones.get(query.episode) is not None
    return found | {"datasets": [_activity(dataset, info) | details]}


def _activity(dataset: OpenDataset, info: DatasetInfo) -> Json:
    return {
        "info": to_json(info) | {"about": None},
        "identity": dataset.identity,
        "rows_sampled": dataset.reader.sampled_rows,
        "room": dataset.rate_limit.allowance,
    }
