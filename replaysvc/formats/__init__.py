"""Other tools' datasets, read and written.

`detection` finds a source's format in the table in `layouts`. Most formats are only a layout, by
which `reader` finds the episodes and `rows` aligns them, with `names` for the usual names, and
`end_to_end` and `endings` for the checks. The few that have more to them are in `tools`. Either
gives `Episode`s whose columns are read only on demand, and `importing` stores them. For an export,
`exporting` gives a dataset's episodes to a writer in `tools`.
"""
