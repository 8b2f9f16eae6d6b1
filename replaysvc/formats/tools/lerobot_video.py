"""Which of a video's frames belong to which rows of a LeRobot episode."""

import numpy as np

from replaysvc.formats.containers.video import Video
from replaysvc.formats.job import Job
from replaysvc_core.arrays import Array
from replaysvc_core.errors import InvalidInput


def frames_of(video: Video, span: tuple[float, float], times: Array, fps: float, job: Job) -> Array:
    """For each row, the number of its frame. None lies outside the episode's `span` of seconds.

    `times` are the rows' own, from the start of the span.
    """
    slack = 0.5 / fps
    first, stop = video.times.searchsorted(np.array(span) - slack)
    shown, wanted = video.times[first:stop], times + max(span[0], 0)
    nearest = shown.searchsorted(wanted - slack)
    found = np.append(shown, np.inf)[nearest] < wanted + slack
    if found.all() and (np.diff(nearest) > 0).all():
        job.note(
            "a video's frames that no row's time names were left out",
            "frame",
            len(shown) - len(times),
        )
        return np.asarray(first + nearest)
    steps = np.diff(shown)
    if len(shown) == len(times) and steps.max(initial=0) < 1.5 * steps.min(initial=np.inf):
        text = "a video has a frame for each row, but other times, so they were paired in order"
        job.note(text, "video")
        return np.arange(first, stop)
    problem = (
        "its timestamps do not rise from frame to frame"
        if found.all()
        else f"it has no frame at {wanted[found.argmin()]:.3f} s"
    )
    raise InvalidInput(
        f"{video.origin} has {len(shown)} frames for its {len(times)} rows, and {problem}"
    )
