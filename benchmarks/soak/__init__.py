"""Long runs under kills and a bad network."""
