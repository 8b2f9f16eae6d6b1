"""The model that the client and the server share: fields, rows, requests, and how to plan a batch.

It is private. Programs use the names that `replaysvc_client` exports.
"""

VERSION = "0.2.0"
