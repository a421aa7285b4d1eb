"""For testing agents with no network: a scripted model, the replay of a stored session, and a clock that skips."""

from perdure.testing.replaying import ReplayError, replay
from perdure.testing.scripted import ScriptedModel, call
from perdure.testing.simulated import SimulatedRuntime

__all__ = ["ReplayError", "ScriptedModel", "SimulatedRuntime", "call", "replay"]
