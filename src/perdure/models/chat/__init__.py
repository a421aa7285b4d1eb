"""OpenAI's Chat Completions protocol, which most other servers speak too."""
