"""One reader for each tool's layout, and a writer for those that can be exported to."""
