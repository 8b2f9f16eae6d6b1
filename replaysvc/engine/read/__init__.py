"""Batches, rows and listings: planned under the lock, and read from the disk outside it."""
