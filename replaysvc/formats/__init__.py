"""Readers of other tools' episode files."""
