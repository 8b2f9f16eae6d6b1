"""Whether agents learn through the service, and how soon."""
