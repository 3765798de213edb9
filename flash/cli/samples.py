"""`flash runs samples`."""

from typing import Annotated, Any

import typer

from flash.cli.options import Json, RunId
from flash.core.errors import NotFoundError


def samples(
    run: RunId,
    step: Annotated[int | None, typer.Option(min=1, help="Which step; by default, the last that is saved.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many episodes to print; 0 is all. --json has all.")] = 8,
    json: Json = False,
) -> None:
    """Show the episodes of a GRPO or OPD step, turn by turn."""
    from flash.cli import console

    episodes = _episodes(run, step)
    if json:
        console.print_json(episodes)
        return
    for episode in episodes[: limit or None]:
        console.say(f"step {episode['step']}, {episode['row']}: reward {console.number(episode['reward'])}", "bold")
        _show_episode(episode)
    if 0 < limit < len(episodes):
        console.say(f"{limit} of {len(episodes)} episodes; --limit 0 shows all.")


def _episodes(run_id: str, step: int | None) -> list[dict[str, Any]]:
    import gzip
    import json
    from pathlib import Path
    from tempfile import TemporaryDirectory

    from flash.cli.embedded import connect
    from flash.core.wire import EPISODES_FILE

    client = connect()
    saved = [checkpoint for checkpoint in client.checkpoints(run_id, pruned=True) if EPISODES_FILE in checkpoint.files]
    if not saved:
        raise NotFoundError(f"{run_id} has no episodes: GRPO and OPD store theirs with each checkpoint")
    step = step or saved[-1].step
    holder = next((checkpoint for checkpoint in saved if checkpoint.step >= step), None)
    if holder is None:
        raise NotFoundError(f"{run_id} has stored its episodes only up to step {saved[-1].step}")
    with TemporaryDirectory(prefix="flash-") as folder:
        client.download_checkpoint(holder, Path(folder), [EPISODES_FILE])
        with gzip.open(Path(folder, EPISODES_FILE)) as lines:
            return [episode for episode in map(json.loads, lines) if episode["step"] == step]


def _show_episode(episode: dict[str, Any]) -> None:
    from flash.cli import console
    from flash.core.messages import answer_of

    lines = [("input", episode["input"])]
    for message in episode["messages"]:
        lines += [("thinking", message["reasoning_content"])] if "reasoning_content" in message else []
        lines += [(message["role"], message["content"])] if message["content"] or "tool_calls" not in message else []
        lines += [("call", answer_of(message))] if "tool_calls" in message else []
    lines += [("cut off", f"turn {number}") for number, turn in enumerate(episode["turns"], 1) if turn["cut_off"]]
    lines += [("unscored", episode["error"])] if episode["error"] else []
    for label, value in lines:
        console.out.print(console.text(f"  {label:<11}", "dim") + console.text(value.replace("\n", "\n" + " " * 13)))
    console.say()
