"""A DreamerV3 world model that trains on batches streamed from a replay store.

`replaysvc_dreamer.losses` is the public API. The other modules implement `replaysvc train` and
`replaysvc demo`, and may change between releases.
"""
