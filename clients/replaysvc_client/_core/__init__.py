"""What the client and the server share: the protocol, its messages and their checks.

Nothing here starts a thread or opens a socket.
"""
