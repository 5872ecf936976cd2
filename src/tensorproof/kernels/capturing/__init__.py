"""`tp.capture`: recording a step once, and replaying it while all that it read is unchanged."""
