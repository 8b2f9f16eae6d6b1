"""A DreamerV3 agent that acts into a replay store and trains on batches streamed from it.

`replaysvc_dreamer.losses` is the public API. The other modules implement `replaysvc train` and
`replaysvc demo`, and may change between releases.
"""
