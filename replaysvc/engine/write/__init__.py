"""From a request to a journal record, and from there into the catalog."""
