"""A chat page on the Vercel AI SDK, with an approval and a tool that the browser runs. Reload it at any moment.

cd examples/ai_sdk
npm install --no-save ai @ai-sdk/react react react-dom esbuild
npx esbuild chat.jsx --bundle --jsx=automatic --outfile=build/chat.js
PERDURE_MODEL=openai:MODEL PERDURE_TOKEN=choose-one uvicorn app:app    # then open /#choose-one
"""

import os

from fastapi import FastAPI
from fastapi.responses import FileResponse, HTMLResponse

from perdure import Agent, Runtime, tool
from perdure.server import AgentServer


@tool(approval=True)
def book(slot: str) -> str:
    """Book a meeting."""
    return f"Booked for {slot}."


agent = Agent(
    os.environ["PERDURE_MODEL"], name="diary", instructions="Book meetings, in the user's time zone.", tools=[book]
)
agents = AgentServer(agent, runtime=Runtime("sqlite:///diary.db"))

app = FastAPI(lifespan=agents.lifespan)
app.mount("/agents", agents)
app.get("/")(lambda: HTMLResponse('<!doctype html><main></main><script type="module" src="chat.js"></script>'))
app.get("/chat.js")(lambda: FileResponse("build/chat.js"))
