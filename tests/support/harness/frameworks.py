"""Agent frameworks' tool loops, as users write them: `python -m tests.support.harness.frameworks NAME BASE_URL`.

A process of its own, so that the frameworks' settings and the guard are in place before anything is imported. It
prints what each loop ended with, as JSON.
"""

import asyncio
import json
import os
import sys

from pydantic import BaseModel

QUIET = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # Or it loads a developer's .env.
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
STRAYED = 97
MODEL = "agent"
KEY = "key"
QUESTION = "What is the weather in 94110?"
TOO_LONG = "a " * 5000


class Report(BaseModel):
    weather: str


def forecast(postcode: str | None) -> str:
    """The weather at a postcode."""
    return f"Sun over {postcode!r}"


def only_loopback(event, arguments):
    """An audit hook. It ends the process, since a library may swallow an exception."""
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else None
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in (None, "127.0.0.1", b"127.0.0.1"):
        os.write(2, f"{event} to {host!r}, which is not loopback\n".encode())
        os._exit(STRAYED)


def langchain(url):
    from langchain.agents import create_agent
    from langchain.agents.structured_output import ProviderStrategy
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI, OpenAI

    reach = {"model": MODEL, "base_url": url, "api_key": KEY, "max_retries": 0}
    asked = {"messages": [{"role": "user", "content": QUESTION}]}
    for responses in (False, True):
        for streaming in (False, True):
            model = ChatOpenAI(**reach, use_responses_api=responses, streaming=streaming)
            yield create_agent(model, [forecast]).invoke(asked)["messages"][-1].text
        agent = create_agent(model, [forecast], response_format=ProviderStrategy(Report))
        yield agent.invoke(asked)["structured_response"].model_dump_json()
    yield OpenAI(**reach).invoke(f"<tool_response>\n{forecast('94110')}\n")
    try:
        ChatOpenAI(**reach).invoke(TOO_LONG)
    except ContextOverflowError:
        yield "too long"


def litellm(url):
    import litellm

    litellm.telemetry = False
    litellm.suppress_debug_info = True
    parameters = {"type": "object", "properties": {"postcode": {"anyOf": [{"type": "string"}, {"type": "null"}]}}}
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": parameters}}]
    for provider in ("openai", "hosted_vllm", "anthropic"):
        reach = {"model": f"{provider}/{MODEL}", "api_base": url, "api_key": KEY, "max_retries": 0}
        for stream in (False, True):
            messages = [{"role": "user", "content": QUESTION}]
            for _ in range(2):
                answer = litellm.completion(**reach, messages=messages, tools=tools, stream=stream)
                said = (litellm.stream_chunk_builder(list(answer)) if stream else answer).choices[0].message
                messages.append(said)
                for call in said.tool_calls or ():
                    result = forecast(**json.loads(call.function.arguments))
                    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
            yield said.content
        try:
            litellm.completion(**reach, messages=[{"role": "user", "content": TOO_LONG}])
        except litellm.ContextWindowExceededError:
            yield "too long"


def agents(url):
    import agents
    from openai import AsyncOpenAI

    async def run(kind, streamed, output_type):
        async with AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            tools = [agents.function_tool(forecast)]
            tools += [agents.WebSearchTool()] if kind is agents.OpenAIResponsesModel else []
            agent = agents.Agent("Forecaster", model=kind(MODEL, client), tools=tools, output_type=output_type)
            if not streamed:
                return (await agents.Runner.run(agent, QUESTION)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION)
            async for _ in result.stream_events():
                pass
            return result.final_output

    agents.set_tracing_disabled(True)
    for kind in (agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel):
        yield asyncio.run(run(kind, streamed=False, output_type=None))
        yield asyncio.run(run(kind, streamed=True, output_type=None))
        yield asyncio.run(run(kind, streamed=False, output_type=Report)).model_dump_json()


def stray(_):
    """Raises only the event of a connection, so that the guard is tested without one."""
    sys.audit("socket.connect", None, ("elsewhere.invalid", 443))
    yield "unnoticed"


if __name__ == "__main__":
    sys.addaudithook(only_loopback)
    os.environ.update(QUIET)
    loops = {one.__name__: one for one in (langchain, litellm, agents, stray)}[sys.argv[1]]
    print(json.dumps(list(loops(sys.argv[2]))))
