"""The learner: its batches, updates, checkpoints and main loop."""
