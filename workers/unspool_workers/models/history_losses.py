"""Finds what a chat template leaves out when an agent sends its earlier turns back."""

from typing import Any

from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.models.history import turns_of
from unspool_workers.models.round_trip import QUESTION, THINKING, Reply
from unspool_workers.runtime.errors import JobFailure

_CALLING = Reply("The moon is full.", "Let me look.", ({"harbour": "Gull Point"},))
_RESULT = {"role": "tool", "tool_call_id": "tideCall0", "content": "High water is at noon."}
_LATER = [
    Reply(content="Sail at noon.").message(),
    {"role": "user", "content": "And tomorrow?"},
]


def history_losses(template: ChatTemplate, has_reasoning: bool) -> list[str]:
    """One sentence for each loss."""

    def prompt(*messages: Any) -> str:
        switches = THINKING if has_reasoning else {}
        return template.render(turns_of(messages), _CALLING.tools(), switches, continues=False)

    calling = (_CALLING if has_reasoning else _CALLING._replace(reasoning="")).message()
    try:
        during = prompt(QUESTION, calling, _RESULT)
        after = prompt(QUESTION, calling, _RESULT, *_LATER)
    except JobFailure as failure:
        return [f"A job with tools is refused. {failure}"]
    losses = []
    parts = {
        "The reasoning before a call": calling["reasoning"],
        "The text beside a call": _CALLING.content,
    }
    for what, text in parts.items():
        if text not in during:
            losses.append(f"{what} is dropped at once.")
        elif text not in after:
            losses.append(f"{what} is dropped when the user speaks again.")
    up_to_result = during.partition(_RESULT["content"])[0]
    if not after.startswith(up_to_result):
        losses.append(
            "Earlier turns change when the user speaks again, so the prefix cache misses."
        )
    return losses
