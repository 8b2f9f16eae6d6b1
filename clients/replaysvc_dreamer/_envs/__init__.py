"""Tasks as sources of rows. Imports no torch."""
