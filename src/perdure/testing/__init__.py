"""For testing agents with no network: a model that follows a script, and the replay of a stored session."""

from perdure.testing.replaying import ReplayError, replay
from perdure.testing.scripted import ScriptedModel, call

__all__ = ["ReplayError", "ScriptedModel", "call", "replay"]
