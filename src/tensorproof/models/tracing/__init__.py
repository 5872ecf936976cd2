"""Where a model's numbers grow too large, or part from those of a reference run."""
