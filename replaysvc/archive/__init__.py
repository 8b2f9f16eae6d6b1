"""A copy of a store in an object store, from which an empty disk is restored."""
