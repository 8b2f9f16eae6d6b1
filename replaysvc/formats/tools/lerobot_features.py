"""What a dataset's fields become in LeRobot, and the statistics that it wants of each."""

import dataclasses
import re

import numpy as np

from replaysvc.formats.columns import is_measurement
from replaysvc.formats.episode import SET_KEY
from replaysvc.formats.exporting import Outgoing
from replaysvc_client import Field
from replaysvc_core.arrays import DTYPES, Array
from replaysvc_core.errors import InvalidInput
from replaysvc_core.fields.names import SET, SIZE, goes_with_action, is_outcome
from replaysvc_core.messages import Json
from replaysvc_core.pictures import is_picture
from replaysvc_core.statistics import Moments

INDICES = ("frame_index", "episode_index", "index", "task_index")
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
# The most numbers that a feature keeps for its quantiles.
_SAMPLE_NUMBERS = 1 << 19
# A picture's statistics are of every so many pixels, across and down.
_PIXEL_STEP = 8
_MIN_SIDE = 16
_MAX_AXES = 5


@dataclasses.dataclass
class Feature:
    """One of LeRobot's columns, and the field that it comes from."""

    name: str
    field: Field
    # "video", "image", "string", or the dtype of its numbers.
    kind: str
    # 1 if a frame takes it from the next row, which has what was done at the frame.
    shift: int
    # Its entry in the `info.json` that it was imported from.
    source: Json = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> list[int]:
        is_picture = self.kind in ("image", "video")
        return [*self.field.shape, 1][:3] if is_picture else list(self.field.shape or (1,))


class Statistics:
    """A feature's moments, which are exact, and its quantiles, from evenly spaced rows."""

    def __init__(self) -> None:
        self._moments = Moments(0, np.zeros(0))
        self._sample: list[Array] = []
        self._frames = self._seen = 0
        self._step = 1

    def add(self, rows: Array, kind: str) -> None:
        self._frames += len(rows)
        if kind in ("video", "image"):
            pixels = rows[:, ::_PIXEL_STEP, ::_PIXEL_STEP]
            rows = pixels.reshape(-1, *pixels.shape[3:] or (1,), 1, 1)
            rows = rows / 255 if rows.dtype == np.uint8 else rows
        rows = rows.astype(np.float64).reshape(len(rows), *rows.shape[1:] or (1,))
        rows = rows[np.isfinite(rows).reshape(len(rows), -1).all(1)]
        if not len(rows):
            return
        values = np.stack([rows.mean(0), rows.var(0) * len(rows), rows.min(0), rows.max(0)])
        self._moments = self._moments.merged(Moments(len(rows), values))
        self._sample.append(rows[-self._seen % self._step :: self._step].copy())
        self._seen += len(rows)
        if self._seen // self._step > max(64, _SAMPLE_NUMBERS // rows[0].size):
            self._sample, self._step = [np.concatenate(self._sample)[::2].copy()], 2 * self._step
        elif len(self._sample) > 64:
            self._sample = [np.concatenate(self._sample)]

    def to_json(self) -> Json:
        if not self._seen:
            return {}
        known = self._moments.statistics()
        found = {key: getattr(known, key) for key in ("min", "max", "mean", "std")}
        quantiles = np.quantile(np.concatenate(self._sample), list(_QUANTILES.values()), axis=0)
        found |= {
            "count": np.array([self._frames]),
            **dict(zip(_QUANTILES, quantiles, strict=True)),
        }
        return {key: value.tolist() for key, value in found.items()}


def features_of(outgoing: Outgoing, origin: Json) -> dict[str, Feature]:
    """By their keys in LeRobot. `origin` is what an import from LeRobot noted."""
    fields = outgoing.fields
    places, sources = origin.get("features", {}), origin.get("info", {}).get("features", {})
    actions = [name for name, field in fields.items() if field.role == "action"]
    features: dict[str, Feature] = {}
    for name, field in fields.items():
        # An import sets the flags whether or not its source has them.
        is_ours = name in ("is_first", "is_last") or (name == "is_terminal" and places)
        is_task = name == "task" and not field.kind.is_numeric
        if name.startswith((SET, SIZE, SIZE)) or ((is_ours or is_task) and name not in places):
            continue
        if len(field.shape) > _MAX_AXES:
            raise InvalidInput(f"field {name!r} has more axes than LeRobot's {_MAX_AXES}")
        kind, dotted = _kind(name, field), name.replace("/", ".")
        if kind != "string" and (field.per == "episode" or SIZE + name in fields):
            kind = field.dtype.name
        shift = (
            is_outcome(name, field.role)
            or field.role == "log"
            or name in ("is_terminal", "success", "fail", "done")
        )
        source: Json = {}
        if name in places:
            key, shift = places[name]
            kind, source = _as_in_source(field, kind, sources.get(key, {}))
        elif field.role == "action":
            key = "action" if len(actions) == 1 else "action." + re.sub(r"^actions?\.", "", dotted)
        elif kind == "video":
            # It names a folder.
            key = "observation.images." + re.sub(r"^images\.|^observation\.(images\.)?", "", dotted)
            key = re.sub(r"[^\w.-]", "_", key)
        elif field.role == "observation" and not shift:
            key = "observation." + (
                "state"
                if name == "obs" and "state" not in fields
                else dotted.removeprefix("observation.")
            )
        elif shift and not goes_with_action(name, field.role):
            key = "next." + (
                "done"
                if name == "is_terminal" and "done" not in fields
                else dotted.removeprefix("next.")
            )
        else:
            key = f"source.{dotted}" if name in ("timestamp", "task", *INDICES) else dotted
        if key in features:
            raise InvalidInput(
                f"the fields {features[key].name!r} and {name!r} would both be {key!r} in LeRobot: "
                "give one another name with `replaysvc cp --rename`"
            )
        features[key] = Feature(name, field, kind, int(shift), source)
        if SIZE + name in fields:
            features[f"size.{key}"] = Feature(SIZE + name, fields[SIZE + name], "int64", int(shift))
        if name in outgoing.absent and outgoing.absent[name][int(shift)]:
            features[SET_KEY + key] = Feature(SET + name, fields[SET + name], "bool", int(shift))
    return features


def _as_in_source(field: Field, kind: str, source: Json) -> tuple[str, Json]:
    """The feature's kind, and its entry if the field still fits that."""
    was, shape = source.get("dtype"), source.get("shape") or [1]
    if was == "video":
        return (
            ("video", source) if field.dtype == np.uint8 and field.shape[2:] == (3,) else (kind, {})
        )
    if was == "image":
        fits = is_picture(field.dtype, field.shape) or kind == "image" or field.shape[2:] == (4,)
        return ("image", source) if fits else (kind, {})
    if was in DTYPES and field.kind.is_numeric and np.prod(shape) == np.prod(field.shape):
        return was, source
    return kind, source if was == kind else {}


def _kind(name: str, field: Field) -> str:
    shape = field.shape
    if not field.kind.is_numeric:
        return "string"
    if len(shape) > 1 and min(shape[:2]) >= _MIN_SIDE and field.role != "action":
        if field.dtype == np.uint8 and shape[2:] == (3,) and not is_measurement(name):
            return "video"
        if (
            field.dtype in (np.uint16, np.float32)
            and shape[2:] in ((), (1,))
            and "depth" in name.lower()
        ):
            return "image"
    return field.dtype.name
