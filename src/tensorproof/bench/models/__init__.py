"""A model's decoding and a training step, timed beside their peers."""
