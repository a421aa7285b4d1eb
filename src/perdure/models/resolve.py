"""Model strings."""

import perdure.models
from perdure.models.presets import PRESETS
from perdure.ports.model import Model
from perdure.types.errors import ConfigError

_CLASSES = {"openai": "OpenAIResponses", "anthropic": "Anthropic", "gemini": "Gemini"}
_ALIASES = {"llamacpp": "llama.cpp", "llama-cpp": "llama.cpp", "azure-openai": "azure", "google": "gemini"}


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
        return perdure.models.Local(name) if name else perdure.models.Local()
    if provider not in _CLASSES and provider not in PRESETS:
        known = ", ".join(sorted(["local", *_CLASSES, *PRESETS]))
        raise ConfigError(f"the model {spec!r} names no provider. Write PROVIDER:NAME, with one of {known}")
    if not name:
        raise ConfigError(f"the model {spec!r} has no name. Write {provider}:NAME")
    if provider in PRESETS:
        return perdure.models.OpenAIChat(name, preset=provider, base_url=base_url)
    model: Model = getattr(perdure.models, _CLASSES[provider])(name, base_url=base_url)
    return model
