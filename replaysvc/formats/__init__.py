"""Other tools' datasets, read and written.

A format's module turns files into `Episode`s whose columns are read only on demand. `detection`
picks the module, `selection` picks the fields, and `sink` stores the rows. For an export,
`outgoing` gives a dataset's episodes to a module's `write`.
"""
