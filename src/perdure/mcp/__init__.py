"""The Model Context Protocol: a server's tools for an agent, and an agent for other clients."""

from perdure.mcp.client import MCPServer
from perdure.mcp.config import load_servers
from perdure.mcp.server import serve_stdio

__all__ = ["MCPServer", "load_servers", "serve_stdio"]
