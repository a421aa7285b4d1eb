"""Running calls at most once, for agents and workflows alike."""
