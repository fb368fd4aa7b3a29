"""Run the calls of every job that uses these tools, and submit each job's next turn.

Run any number of copies: python examples/tool_executor.py

Each later turn has the first job's id as `first_id` in its metadata. If a copy dies, another takes
its work over. A call may then run twice, but a turn is submitted only once.
"""

import asyncio
import json
import logging
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from itertools import takewhile

from msgspec.structs import replace

from unspool import Client, Delivery, InvalidJob, JobConflict, QueueFull, StreamLost, ToolCall

MAX_TURNS = 3
JOBS_AT_ONCE = 16
log = logging.getLogger("tool_executor")


async def wait(seconds: float) -> str:
    await asyncio.sleep(min(float(seconds), 60))
    return f"It is now {datetime.now():%H:%M:%S.%f}."


TOOLS = {"wait": wait}


async def run_call(call: ToolCall) -> str:
    # A tool with side effects should pass `call.id` on as its idempotency key.
    log.info("Running %s.", call.id)
    try:
        return await TOOLS[call.name](**json.loads(call.arguments))
    except (KeyError, TypeError, ValueError) as error:  # the model chose the name and arguments
        return f"That call is wrong: {error!r}"


async def take_next_turn(client: Client, delivery: Delivery) -> None:
    result = delivery.result
    calls = [call for call in result.tool_calls if call.complete]
    # A cancelled or failed job can hold complete calls too, and nobody wants those run.
    if result.status != "finished" or not calls:
        return
    job = await delivery.job()
    if not job.tools or any(tool["function"]["name"] not in TOOLS for tool in job.tools):
        return  # its own caller runs those tools
    outcomes = await asyncio.gather(*map(run_call, calls))
    answers = [
        {"role": "tool", "tool_call_id": call.id, "content": outcome}
        for call, outcome in zip(calls, outcomes, strict=True)
    ]
    messages = [*job.messages, result.to_message(), *answers]
    since_the_user = takewhile(lambda message: message["role"] != "user", reversed(messages))
    turn = 1 + sum(message["role"] == "assistant" for message in since_the_user)
    next_job = replace(
        job,
        # Every copy makes the same id of this result, and no other tenant can guess it.
        id="turn_" + sha256(json.dumps(result.to_dict()).encode()).hexdigest()[:32],
        messages=messages,
        metadata={"first_id": result.job_id} | result.metadata,
        tool_choice="auto" if turn < MAX_TURNS else "none",  # the last turn has to answer
    )
    # A conflict means that a copy which died had submitted this turn, with other tool outcomes.
    with suppress(JobConflict):
        await client.submit(next_job)


async def handle(client: Client, delivery: Delivery) -> None:
    try:
        await take_next_turn(client, delivery)
    except InvalidJob as error:  # such as a conversation that has grown too large
        await delivery.park(str(error))
    except Exception as error:
        log.warning("Job %s will be retried: %r", delivery.job_id, error)
        await delivery.retry(after=30 if isinstance(error, QueueFull) else 2**delivery.count)
    else:
        await delivery.ack()


async def keep_working(client: Client) -> None:
    while True:
        # Without start="new", a new group would run the calls of all stored results again.
        deliveries = client.subscribe("tool-executor", start="new", redeliver_after=5)
        try:
            async for delivery in deliveries:
                await handle(client, delivery)
        except StreamLost as error:
            log.error("These jobs expired before their calls were run: %s", error.job_ids)


async def main() -> None:
    async with Client() as client:
        await asyncio.gather(*(keep_working(client) for _ in range(JOBS_AT_ONCE)))


logging.basicConfig(level=logging.INFO, format="%(message)s")
asyncio.run(main())
