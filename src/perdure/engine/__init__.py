"""The loop, and what it takes to run it for a stored session."""
