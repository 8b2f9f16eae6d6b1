"""Everything that touches the disk: journal, zarr segments, manifest."""
