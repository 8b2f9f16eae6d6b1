"""The way in: rows and updates are checked in the caller's thread, and sent from another."""
