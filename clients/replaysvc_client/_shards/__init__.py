"""Datasets that are spread over several servers.

docs/reference/sharding.md says how they behave.
"""
