"""pydantic-ai on DBOS, for the `durable` workload. Each model request and each tool call is a step."""

from collections.abc import AsyncIterator

from harness import PROMPT, STORE, Run, add, main  # isort: split

from dbos import DBOS
from pydantic_ai import Agent, UsageLimits
from pydantic_ai.durable_exec.dbos import DBOSDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def make(url: str, model: str) -> Run:
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{STORE}/dbos.db", "log_level": "ERROR"})
    chat = OpenAIChatModel(model, provider=OpenAIProvider(base_url=url, api_key="unused"))
    agent = Agent(chat, name="bench", tools=[DBOS.step()(add)], capabilities=[DBOSDurability()])

    @DBOS.workflow()
    async def converse() -> str:
        return (await agent.run(PROMPT, usage_limits=UsageLimits(request_limit=1000))).output

    DBOS.launch()

    async def run(resume: bool) -> AsyncIterator[str]:
        yield await converse()

    return run


main(make)
