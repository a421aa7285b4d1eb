"""What user code sees of an execution: values, the interrupt signal, the event bus and settings."""

from perdure.context.context import AgentContext

__all__ = ["AgentContext"]
