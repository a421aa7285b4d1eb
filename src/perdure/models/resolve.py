"""Model strings."""

import re
from importlib import import_module
from typing import Any

from perdure.models.presets import PRESETS
from perdure.ports.model import Model
from perdure.types.errors import ConfigError

HOMES = {  # each is imported when it is first named
    "Anthropic": "anthropic.request",
    "Fallback": "fallback",
    "Gemini": "gemini.request",
    "Local": "local",
    "OpenAIChat": "chat.request",
    "OpenAIResponses": "responses.request",
    "from_openai": "openai_history",
    "to_openai": "openai_history",
}
# For each provider: a pattern for the model's name, and the class and preset that serve such a name.
_ROUTES = {
    "openai": [("", "OpenAIResponses", "openai")],
    "azure-responses": [("", "OpenAIResponses", "azure")],
    "anthropic": [("", "Anthropic", "anthropic")],
    "gemini": [("", "Gemini", "gemini")],
    "bedrock": [
        (r"anthropic\.|claude", "Anthropic", "bedrock"),
        (r"openai\.(?!gpt-oss)", "OpenAIResponses", "bedrock"),
        ("", "OpenAIChat", "bedrock-chat"),
    ],
    "vertex": [("claude", "Anthropic", "vertex"), ("", "Gemini", "vertex")],
    **{preset: [("", "OpenAIChat", preset)] for preset in PRESETS},
}
_ALIASES = {"llamacpp": "llama.cpp", "llama-cpp": "llama.cpp", "azure-openai": "azure", "google": "gemini"}


def load(name: str) -> Any:
    return getattr(import_module(f"perdure.models.{HOMES[name]}"), name)


def resolve_model(spec: str | Model, *, base_url: str | None = None) -> Model:
    """The model that "provider:name" stands for. Neither the network nor the key is touched until it is asked."""
    if not isinstance(spec, str):
        if isinstance(spec, type) or not callable(getattr(spec, "stream", None)):
            raise ConfigError(f"a model is a string such as 'openai:NAME' or an instance of Model, not {spec!r}")
        if base_url:
            raise ConfigError("a base URL goes with a model string; a model object takes its own base_url")
        return spec
    provider, _, name = spec.strip().partition(":")
    provider = _ALIASES.get(provider.lower(), provider.lower())
    if provider == "local":
        if base_url:
            raise ConfigError("a local model has no base URL; for a server, write openai-chat:NAME")
        local: Model = load("Local")(name) if name else load("Local")()
        return local
    if provider not in _ROUTES:
        known = ", ".join(sorted(["local", *_ROUTES]))
        raise ConfigError(f"the model {spec!r} names no provider. Write PROVIDER:NAME, with one of {known}")
    if not name:
        raise ConfigError(f"the model {spec!r} has no name. Write {provider}:NAME")
    kind, preset = next((kind, preset) for pattern, kind, preset in _ROUTES[provider] if re.search(pattern, name))
    model: Model = load(kind)(name, preset=preset, base_url=base_url)
    return model
