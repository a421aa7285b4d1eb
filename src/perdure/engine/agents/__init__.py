"""The agent as a program: the loop of model replies and calls."""
