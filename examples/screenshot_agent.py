"""A computer-use loop for Holo2: a screenshot goes in, and reasoning and a click come out.

Run: python examples/screenshot_agent.py MODEL "Open the settings" screen-1.png screen-2.png

The files stand in for a real screen. An agent would make each click, and then take a screenshot.
"""

import sys
from typing import Annotated

import msgspec

from unspool import Job, Reasoning, SyncClient, image_part

# Holo2 gives positions in thousandths of the screenshot's width and height.
Position = Annotated[int, msgspec.Meta(ge=0, le=1000)]
INSTRUCTIONS = (
    "You operate a computer. Look at the newest screenshot, and choose the next click. Answer "
    'with JSON: {"x": ..., "y": ...}, each from 0 to 1000, measured from the top left corner.'
)


class Click(msgspec.Struct, forbid_unknown_fields=True):
    x: Position
    y: Position


def main(model: str, task: str, *screenshots: str) -> None:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": task}]
    with SyncClient() as client:
        for screenshot in screenshots:
            # Every turn sends the earlier screenshots again. Redis stores each of them once, and
            # the generator has them in its prefix cache.
            messages.append({"role": "user", "content": [image_part(screenshot)]})
            job_id = client.submit(
                Job(model=model, messages=messages, response_format=Click, temperature=0)
            )
            for _, event in client.events(job_id):
                if isinstance(event, Reasoning):
                    print(event.text, end="", file=sys.stderr, flush=True)
            result = client.result(job_id)
            click = result.parse(Click)
            print(f"{screenshot}: click at {click.x / 10}% across, {click.y / 10}% down")
            messages.append(result.to_message())


main(*sys.argv[1:])
