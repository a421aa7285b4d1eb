"""Where each provider is and how it departs from its protocol, as data."""

from collections.abc import Mapping
from typing import Any, Literal

from msgspec import Struct, field

from perdure.models.media import IMAGES, PDF


class Service(Struct, frozen=True):
    url: str  # empty where every customer has their own
    url_variables: tuple[str, ...]
    key_variables: tuple[str, ...]
    needs_key: bool = True  # at `url`; any other address is left to say for itself
    media: tuple[str, ...] = IMAGES  # what is sent unless the user says otherwise
    media_urls: tuple[str, ...] = IMAGES  # taken as a URL that the provider fetches
    key_header: str = "authorization"
    default_path: str = ""  # for an address that has none
    provider: str = ""  # in a model's string, where that is not the preset's name
    token_variables: tuple[str, ...] = ()  # for a bearer token, which serves where there is no key
    function_gives_token: bool = False  # what an `api_key` function returns is such a token, and not a key
    header_variables: tuple[tuple[str, str], ...] = ()  # each a header, and the variable that fills it
    cloud: Literal["bedrock", "vertex"] | None = None


class ChatService(Service, frozen=True):
    """A server of OpenAI's Chat Completions protocol."""

    new_limit_models: str = r"(?!)"  # a pattern for those that take max_completion_tokens, and not max_tokens
    # The body fields for a thinking level. A level that is not listed is sent as `reasoning_effort`.
    thinking: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    asks_for_usage: bool = True
    call_id: str = r"[!-~]{1,40}"
    needs_reasoning: bool = False  # in every message of a tool loop, even one that another model wrote
    user_may_follow_tool: bool = True
    heeds_tool_choice: bool = True  # or else drops it without a word
    cached_on_request: tuple[str, ...] = ()  # prefixes of the models that cache only when asked to


_LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
OPENAI_ACCOUNT = (("openai-organization", "OPENAI_ORG_ID"), ("openai-project", "OPENAI_PROJECT_ID"))
CHAT_MEDIA = (*IMAGES, PDF, "audio/wav", "audio/mpeg")
_NO_MINIMAL = {"minimal": {"reasoning_effort": "low"}}
_BY_TEMPLATE = {level: {"chat_template_kwargs": {"enable_thinking": level != "off"}} for level in ("off", *_LEVELS)}

PRESETS: dict[str, ChatService] = {
    "openai-chat": ChatService(
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL",),
        ("OPENAI_API_KEY",),
        media=CHAT_MEDIA,
        header_variables=OPENAI_ACCOUNT,
        new_limit_models=r"(ft:|openai/)?((chat)?gpt-(?!oss)|o\d|chat-|codex)",
    ),
    "azure": ChatService(
        "",
        ("AZURE_OPENAI_ENDPOINT",),
        ("AZURE_OPENAI_API_KEY",),
        media=CHAT_MEDIA,
        key_header="api-key",
        default_path="/openai/v1",
        token_variables=("AZURE_OPENAI_AD_TOKEN",),
        function_gives_token=True,
        new_limit_models="",
    ),
    "bedrock-chat": ChatService(
        "",
        ("AWS_BEDROCK_BASE_URL",),
        ("AWS_BEARER_TOKEN_BEDROCK",),
        media_urls=(),
        default_path="/v1",
        cloud="bedrock",
    ),
    "deepseek": ChatService(
        "https://api.deepseek.com",
        ("DEEPSEEK_BASE_URL",),
        ("DEEPSEEK_API_KEY",),
        media=(),
        thinking={"off": {"thinking": {"type": "disabled"}}, **_NO_MINIMAL},
        needs_reasoning=True,
    ),
    "groq": ChatService(
        "https://api.groq.com/openai/v1",
        ("GROQ_BASE_URL",),
        ("GROQ_API_KEY",),
        default_path="/openai/v1",
        new_limit_models="",
        thinking=_NO_MINIMAL,
    ),
    "llama.cpp": ChatService(
        "http://127.0.0.1:8080/v1",
        ("LLAMA_BASE_URL",),
        ("LLAMA_API_KEY",),
        needs_key=False,
        media=(*IMAGES, "audio/wav", "audio/mpeg"),
        default_path="/v1",
        thinking=_BY_TEMPLATE,
    ),
    "mistral": ChatService(
        "https://api.mistral.ai/v1",
        ("MISTRAL_BASE_URL",),
        ("MISTRAL_API_KEY",),
        default_path="/v1",
        thinking={level: {"reasoning_effort": "high"} for level in _LEVELS},
        asks_for_usage=False,
        call_id=r"[a-zA-Z0-9]{9}",
        user_may_follow_tool=False,
    ),
    "ollama": ChatService(
        "http://127.0.0.1:11434/v1",
        ("OLLAMA_BASE_URL", "OLLAMA_HOST"),
        ("OLLAMA_API_KEY",),
        needs_key=False,
        media=("image/png", "image/jpeg", "image/webp"),
        media_urls=(),
        default_path="/v1",
        heeds_tool_choice=False,
        thinking=_NO_MINIMAL,
    ),
    "openrouter": ChatService(
        "https://openrouter.ai/api/v1",
        ("OPENROUTER_BASE_URL",),
        ("OPENROUTER_API_KEY",),
        media=CHAT_MEDIA,
        media_urls=(*IMAGES, PDF),
        thinking={level: {"reasoning": {"effort": level}} for level in _LEVELS}
        | {"off": {"reasoning": {"effort": "none"}}},
        cached_on_request=("anthropic/",),
    ),
    "vllm": ChatService(
        "http://127.0.0.1:8000/v1",
        ("VLLM_BASE_URL",),
        ("VLLM_API_KEY",),
        needs_key=False,
        media=(*IMAGES, "audio/wav", "audio/mpeg"),
        default_path="/v1",
        thinking=_BY_TEMPLATE,
    ),
}
