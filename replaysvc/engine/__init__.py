"""Datasets: schema, budget, sealing and recovery. No HTTP."""
