"""Front ends. `thread`, `intake` and `following` are the mechanism, and each protocol is a translation over them."""
