"""Run as a program: openai-agents with its defaults, on the prompt that is its argument."""

import asyncio
import json
import sys

from agents import Agent, Runner, function_tool


@function_tool
def locate(person: str) -> str:
    """Where a person is."""
    return {"Ada": "Oslo"}[person]


@function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return {"Oslo": "Sleet"}[city]


async def main(prompt):
    agent = Agent(name="Forecaster", instructions="Be brief.", tools=[locate, weather])
    whole = await Runner.run(agent, prompt)
    streamed = Runner.run_streamed(agent, prompt)
    events = [event.data.to_dict() async for event in streamed.stream_events() if event.type == "raw_response_event"]
    print(json.dumps({"outputs": [whole.final_output, streamed.final_output], "events": events}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
