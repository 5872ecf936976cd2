"""Training: one step and one loop, for a new model or for any part of a loaded one."""
