"""Keeping the directory in step with the catalog: checkpoints, cleanup and recovery."""
