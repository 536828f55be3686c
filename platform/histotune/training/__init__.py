"""The trainer, its batches, losses and checkpoints."""
