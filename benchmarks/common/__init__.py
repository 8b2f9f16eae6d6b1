"""What the benchmarks share: workloads, a server, timing and the report."""
