"""Decides what a change of settings means for a dataset, without changing it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from replaysvc_client._checks import brief, check_count, check_seconds
from replaysvc_client._frames import Frame
from replaysvc_client.errors import Conflict, InvalidInput

from .catalog import Catalog
from .limiter import check_limiter
from .limits import Limits


def admit_settings(catalog: Catalog, given: Mapping[str, Any], limits: Limits) -> Frame | None:
    """The change that applies the settings given; None if they are in force already."""
    settings, schema = catalog.settings, catalog.schema
    for key, size in (("max_steps", catalog.steps), ("max_bytes", catalog.stored_bytes)):
        if key in given:
            budget = check_count(given[key], key)
            if 0 < budget < size and budget != getattr(settings, key) and not given.get("shrink"):
                raise Conflict(
                    f"{key}={budget} is below the current size of {size}, so it would erase data: "
                    "pass shrink=True if you mean that"
                )
            changes: dict[str, Any] = {key: budget}
            settings = dataclasses.replace(settings, **changes)
    if "idle_timeout" in given:
        seconds = check_seconds(given["idle_timeout"], "idle_timeout") or 0.0
        settings = dataclasses.replace(settings, idle_timeout=seconds)
    if "fields" in given:
        limits.check("max_fields", len(given["fields"]), "the number of fields")
        schema = schema.declare(given["fields"], empty=not catalog.counters.total_episodes)
    if "precision" in given:
        if given["precision"] not in (16, 32):
            raise InvalidInput(f"precision must be 16 or 32, got {brief(given['precision'])}")
        schema = schema.with_precision(int(given["precision"]))
    limits.check_schema(schema, catalog.schema)
    limiter = old = catalog.limiter and catalog.limiter.settings()
    if "limiter" in given:
        limiter = check_limiter(given["limiter"], catalog.limiter)
    if settings == catalog.settings and schema is catalog.schema and limiter == old:
        return None
    return Frame({"settings": vars(settings), "schema": schema.to_json(), "limiter": limiter})
