"""The formats that have metadata of their own to read, and those that can be exported to."""
