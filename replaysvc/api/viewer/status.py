"""All that a page polls for, by which it learns that what it shows has changed or gone."""

import contextlib
import hashlib
import json
import time

from replaysvc.api.viewer import batches, episodes
from replaysvc.api.viewer.queries import StatusQuery
from replaysvc.api.viewer.source import Source
from replaysvc.engine.read.layout import picture_layout
from replaysvc.engine.service import Service
from replaysvc.engine.snapshots import SEPARATOR
from replaysvc.engine.state.mutable import COLUMN
from replaysvc_core.errors import NotFound
from replaysvc_core.info import DatasetInfo
from replaysvc_core.messages import Json
from replaysvc_core.requests import GetInfo
from replaysvc_core.wire import to_json


def status(service: Service, query: StatusQuery) -> Json:
    """`datasets` lacks one that does not exist. `clock` is for working out rates."""
    store = service.store
    found: Json = {"clock": time.monotonic(), "broken": list(store.broken.copy().values())}
    names = [each.name for each in store.datasets()] if query.dataset is None else [query.dataset]
    infos = {}
    for name in names:
        with contextlib.suppress(NotFound):
            source = Source.of(service, name)
            infos[source] = source.send(GetInfo())
    lost = {shard for info in infos.values() for shard in info.lost_shards}
    found["broken"] += [
        f"Shard {shard} does not answer, so its data is left out" for shard in sorted(lost)
    ]
    if query.dataset is None or not infos:
        return found | {"datasets": [_activity(*pair) for pair in infos.items()]}
    ((source, info),) = infos.items()
    dataset, catalog = source.part, source.part.catalog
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
        found |= episodes.one_episode(source, query.episode)
    return found | {"datasets": [_activity(source, info) | details]}


def _activity(source: Source, info: DatasetInfo) -> Json:
    """Learners tell each shard of an equal share of their rows."""
    return {
        "info": to_json(info) | {"about": None},
        "identity": source.part.identity,
        "rows_sampled": source.part.reader.sampled_rows * source.shards,
        "room": source.part.rate_limit.allowance,
    }
