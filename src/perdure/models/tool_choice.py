"""Keeping to `ModelRequest.tool_choice` where the provider cannot: the model is told, and its reply is checked."""

from perdure.ports.model import ModelReply, ModelRequest
from perdure.types.errors import ModelError
from perdure.types.messages import Message, StopReason


def with_choice_in_words(request: ModelRequest, name: str) -> ModelRequest:
    """`name` is what the model knows the chosen tool as. The words come last, so that the prompt's cache still hits."""
    demands = {"none": "Answer now, without calling any tool.", "required": "Reply by calling one of your tools."}
    demand = demands.get(request.tool_choice, f"Reply by calling the tool {name}, and no other.")
    return request.replace(messages=[*request.messages, Message.user(demand)], tool_choice="auto")


def check_choice(reply: ModelReply, choice: str) -> None:
    called = {call.name for call in reply.message.tool_calls}
    is_kept = {"none": not called, "required": bool(called)}.get(choice, called == {choice})
    if not is_kept and reply.stop_reason is not StopReason.LENGTH:
        raise ModelError(
            f"the model did not keep to tool_choice={choice!r}, which its provider cannot force.", "protocol"
        )
