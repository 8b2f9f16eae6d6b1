"""The way out: plans and chunks are fetched ahead of use, and put together as batches."""
