"""Checkpoints on a disk or on the Hub: finding, checking, reading and writing them."""
