"""Finding the work that is due, and having it run: here, or through Temporal."""
