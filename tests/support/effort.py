"""Whether this is the quick run of `make test`, or the long one of `make test-thorough`."""

from hypothesis import settings


def thorough():
    return not settings.default.derandomize
