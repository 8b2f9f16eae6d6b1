"""Actors and the evaluator, and how a learner's policy reaches them."""
