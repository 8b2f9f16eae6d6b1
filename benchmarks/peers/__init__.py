"""The systems that replaysvc is compared with."""
