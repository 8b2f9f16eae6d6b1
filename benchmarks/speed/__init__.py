"""The cases of `make bench`, which `table.py` lists."""
