"""Kinds of file, opened as columns. These modules know nothing about episodes."""
