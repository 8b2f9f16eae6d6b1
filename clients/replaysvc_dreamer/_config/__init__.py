"""A run's settings, from presets, files and flags. Imports no torch."""
