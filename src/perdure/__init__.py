"""A runtime for LLM agents that do real work."""
