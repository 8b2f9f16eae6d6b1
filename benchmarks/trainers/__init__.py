"""Runs other people's trainers on the adapters, and checks every cell that they are given."""
