"""The two protocols that the engine is written against: `Model` and `Store`."""
