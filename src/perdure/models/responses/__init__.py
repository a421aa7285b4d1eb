"""OpenAI's Responses protocol, used without storage on the server."""
