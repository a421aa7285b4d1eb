"""A server written on the wire, with an OAuth provider beside it, for what a server on the SDK would not do."""

import base64
import hashlib
import secrets
from contextlib import asynccontextmanager

from aiohttp import web
from yarl import URL

WHOAMI = {"name": "whoami", "inputSchema": {"type": "object"}}


def text(value):
    return {"content": [{"type": "text", "text": value}]}


class WireServer:
    """`methods` maps a method to a function of its params and the user. A protected one wants a token."""

    def __init__(self, *, protected=False, **methods):
        self.protected, self.methods = protected, {name.replace("_", "/"): one for name, one in methods.items()}
        self.methods.setdefault("tools/list", lambda params, user: {"tools": [WHOAMI]})
        self.methods.setdefault("tools/call", lambda params, user: text(user))
        self.at_browser = "ann"  # who is signed in to the provider
        self.tokens, self.refresh_tokens, self._codes = {}, {}, {}
        self.sign_ins = 0

    @asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_post("/mcp", self._rpc)
        app.router.add_get("/.well-known/oauth-protected-resource/mcp", self._resource)
        app.router.add_get("/.well-known/oauth-authorization-server", self._provider)
        app.router.add_get("/authorize", self._authorize)
        for name in ("register", "token", "revoke"):
            app.router.add_post(f"/{name}", getattr(self, f"_{name}"))
        self.runner = web.AppRunner(app)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", 0).start()
        self.origin = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        self.url = f"{self.origin}/mcp"
        try:
            yield self
        finally:
            await self.runner.cleanup()

    async def _rpc(self, request):
        user = self.tokens.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if self.protected and user is None:
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        message = await request.json()
        if "id" not in message:
            return web.Response(status=202)
        result = None
        if message["method"] == "initialize":
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "instructions": "Be brief."}
            result["serverInfo"] = {"name": "wire", "version": "1"}
        elif method := self.methods.get(message["method"]):
            result = method(message.get("params", {}), user)
        if isinstance(result, web.Response):
            return result
        reply = {"error": {"code": -32601, "message": "Refused"}} if result is None else {"result": result}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], **reply})

    async def _resource(self, request):
        return web.json_response({"resource": self.url, "authorization_servers": [self.origin]})

    async def _provider(self, request):
        paths = {"authorization": "authorize", "token": "token", "registration": "register", "revocation": "revoke"}
        endpoints = {f"{name}_endpoint": f"{self.origin}/{path}" for name, path in paths.items()}
        return web.json_response({"issuer": self.origin, "code_challenge_methods_supported": ["S256"], **endpoints})

    async def _register(self, request):
        return web.json_response({**await request.json(), "client_id": "registered"}, status=201)

    async def _authorize(self, request):
        self.sign_ins += 1
        self._codes[code := secrets.token_hex()] = self.at_browser, request.query["code_challenge"]
        raise web.HTTPFound(URL(request.query["redirect_uri"]).with_query(code=code, state=request.query["state"]))

    async def _token(self, request):
        form, user = await request.post(), None
        if form["grant_type"] == "authorization_code":
            user, challenge = self._codes.pop(form["code"])
            proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
            assert proof.decode().rstrip("=") == challenge
        elif form["grant_type"] == "refresh_token":
            user = self.refresh_tokens.pop(form["refresh_token"], None)
        elif request.headers.get("Authorization") == f"Basic {base64.b64encode(b'robot:dummy-secret').decode()}":
            user = "robot"
        if user is None:
            return web.json_response({"error": "invalid_grant"}, status=400)
        access, refresh = secrets.token_hex(), secrets.token_hex()
        self.tokens[access] = self.refresh_tokens[refresh] = user
        return web.json_response({"access_token": access, "refresh_token": refresh, "token_type": "Bearer"})

    async def _revoke(self, request):
        token = (await request.post())["token"]
        self.tokens.pop(token, None)
        self.refresh_tokens.pop(token, None)
        return web.Response()
