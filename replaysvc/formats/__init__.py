"""Other tools' datasets, read and written.

A reader in `tools` turns files into `Episode`s whose columns are read only on demand. `detection`
picks the reader from `registry`, and `importing` stores the rows. For an export, `exporting` gives
a dataset's episodes to a writer.
"""
