"""A dataset as the viewer reads it: this store's, or that of all its shards."""

from replaysvc.engine.call import Call
from replaysvc.engine.service import Service
from replaysvc_core.identity import DatasetRef
from replaysvc_core.requests import R, Request


class Source:
    """Takes the requests of one call. `part` is what this store has, and knows of the learners."""

    def __init__(self, service: Service, call: Call) -> None:
        self._service, self._call = service, call
        self.part = service.store.require(call)
        sharing = self.part.catalog.shard
        self.shards = sharing.count if sharing else 1
        self.whole = service.whole(self.part.name) if sharing and service.whole else None

    @classmethod
    def of(cls, service: Service, name: str) -> "Source":
        return cls(service, Call(DatasetRef(name)))

    def send(self, request: Request[R]) -> R:
        return self.whole.send(request) if self.whole else self._service.serve(self._call, request)
