"""Bedrock and Vertex: where they are, and how a request is signed. The protocols are the vendors' own."""
