"""Let a model call a tool, and give it the outcome, until it answers.

Run: python examples/tool_loop.py MODEL "When is high tide in Cork?"
"""

import asyncio
import json
import sys

from unspool import Client, Job, ToolCall

TOOL = {
    "type": "function",
    "function": {
        "name": "high_tide",
        "description": "The time of the next high tide in a port.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string"}},
            "required": ["port"],
        },
    },
}
TIDES = {"Cork": "14:05", "Brest": "13:20"}


def run_tool(call: ToolCall) -> str:
    # A complete call's arguments are a JSON object, but its name and keys are the model's own.
    if call.name != "high_tide":
        return f"There is no tool {call.name}."
    return TIDES.get(str(json.loads(call.arguments).get("port")), "That port is unknown.")


async def main(model: str, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    async with Client() as client:
        for choice in ("auto", "auto", "none"):  # the last round has to answer
            job = Job(model=model, messages=messages, tools=[TOOL], tool_choice=choice)
            result = await client.result(await client.submit(job))
            # A cancelled or failed job can hold complete calls too, and nobody wants those run.
            if result.status != "finished":
                sys.exit(result.error.message if result.error else "The job was cancelled.")
            calls = [call for call in result.tool_calls if call.complete]
            if not calls:
                break
            messages.append(result.to_message())
            for call in calls:
                outcome = run_tool(call)
                print(f"{call.name}({call.arguments}) -> {outcome}")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": outcome})
    print(result.content)


asyncio.run(main(*sys.argv[1:]))
