"""What a dataset holds, in memory. No I/O happens here."""
