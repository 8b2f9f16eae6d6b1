"""Other tools' datasets, read and written.

`detection` finds a source's format in the table in `layouts`. Most formats are only a layout, by
which `splitting` finds the episodes and `reader` aligns their rows; the few that have more to them
are in `tools`. Either gives `Episode`s whose columns are read only on demand, and `importing`
stores them. For an export, `exporting` gives a dataset's episodes to a writer in `tools`.
"""
