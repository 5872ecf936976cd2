"""Two functions of a user's, checked against each other and timed in turns."""
