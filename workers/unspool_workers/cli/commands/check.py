"""`unspool check`: whether a model's formats are read right, from its tokenizer alone."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from unspool.parsing.formats import load_plugins
from unspool_workers.cli.common import async_command
from unspool_workers.engines.loading import needs_extra
from unspool_workers.models.template_file import read_template
from unspool_workers.runtime.escaping import one_line

if TYPE_CHECKING:
    from unspool_workers.models.round_trip import Outcome, Reply


@click.command()
@click.argument("model")
@click.option("--reasoning-parser", metavar="NAME", help="Check this one, not the one detected.")
@click.option("--tool-call-parser", metavar="NAME", help="Check this one, not the one detected.")
@click.option(
    "--chat-template",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A template to use in place of the model's own.",
)
@click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model.")
@async_command
async def check(
    model: str,
    reasoning_parser: str | None,
    tool_call_parser: str | None,
    chat_template: Path | None,
    trust_remote_code: bool,
    redis_url: str,
    prefix: str,
) -> int:
    """Check that a model's reasoning and tool calls are read right. No weights are loaded.

    Hard turns are written through the model's chat template, and parsed back. The exit status is 1
    if reasoning or a plain call would be misread.
    """
    load_plugins()
    with needs_extra("openai", user="`unspool check`"):
        from unspool_workers.models.hf_model import HfModel
        from unspool_workers.models.history_losses import history_losses
        from unspool_workers.models.round_trip import TURNS

    named = (reasoning_parser, tool_call_parser)
    template = read_template(chat_template) if chat_template else None
    loaded = HfModel(model, template, None, trust_remote_code, named, may_misread=True)
    if not loaded.has_template:
        raise click.ClickException("The model has no chat template. Give one with --chat-template.")
    choice = loaded.format_choice
    for kind, name, given in zip(("Reasoning", "Tool"), choice.formats, named, strict=True):
        click.echo(f"{kind} format: {name or 'none'} ({'named' if given else 'detected'})")
    click.echo("\nWritten through the template, and parsed back:")
    for name, outcome in choice.outcomes().items():
        click.echo(f"  {name:22}{_described(outcome, TURNS[name])}")
    click.echo("\nWhat a tool history loses:")
    has_reasoning = loaded.reasoning_parser not in (None, "none")
    for loss in history_losses(loaded.template, has_reasoning) or ["Nothing."]:
        click.echo(f"  {one_line(loss)}")
    if faults := choice.faults():
        click.echo("\n" + "\n".join(faults.values()))
        return 1
    return 0


def _described(outcome: "Outcome", sent: "Reply") -> str:
    if outcome.verdict == "survives":
        return "survives"
    if outcome.verdict == "unwritten":
        return "not checked: the template does not write all of it"
    lines = {"sent": _shown(sent), "written": repr(outcome.written), "read": _shown(outcome.read)}
    return "CHANGED" + "".join(f"\n    {name:9}{one_line(text)}" for name, text in lines.items())


def _shown(reply: "Reply") -> str:
    return json.dumps({k: v for k, v in reply._asdict().items() if v}, ensure_ascii=False)
