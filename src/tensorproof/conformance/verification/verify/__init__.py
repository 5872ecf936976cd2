"""`verify`: judging any kernel against its author's own reference."""
