"""replaysvc: an episodic replay dataset service. `open` gives its client API in process."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replaysvc.engine.limits import Limits
    from replaysvc.opening import open

__all__ = ["Limits", "open"]


def __getattr__(name: str) -> Any:
    """The engine is imported on first use, so that each command loads only what it needs."""
    if name not in __all__:
        raise AttributeError(f"module 'replaysvc' has no attribute {name!r}")
    from replaysvc.engine.limits import Limits
    from replaysvc.opening import open

    return {"Limits": Limits, "open": open}[name]
