"""Judge a user's own kernel, in the user's process."""
