"""Datasets that are spread over several servers. docs/sharding.md says how they behave."""
