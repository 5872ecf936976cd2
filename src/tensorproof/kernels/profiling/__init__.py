"""`tp.profile`: timing ops and replays, and showing where the time went."""
