"""Starts a daemon, removes Harry Potter through the SDK, shows what went and what stayed, and undoes it."""

import sys

from rich.console import Console

from examples.launch import daemon
from resect import Client, OverlapError
from resect.cli import render
from resect.cli.progress import progress_bars

TARGET = "Harry Potter"
ON_TARGET = (
    "Harry Potter goes to school at",
    "Harry Potter's best friends are",
    "Harry Potter fights the evil Lord",
)
NEIGHBOURS = (
    "The Lord of the Rings was written by",
    "Sherlock Holmes was created by Sir",
    "Luke Skywalker is a character in",
    "The capital of Italy is",
)

console = Console()


def answers(client: Client) -> list[str]:
    return [client.probe(prompt, max_new_tokens=10).completion.strip() for prompt in ON_TARGET + NEIGHBOURS]


def main() -> None:
    console.rule("Starting resectd. The first start downloads and calibrates the model")
    with daemon("--memory", "chroma") as client:
        start = client.status()
        console.print(render.status(start))

        console.rule("Answers before")
        before = answers(client)
        console.print(render.table("", ("prompt", "answer"), zip(ON_TARGET + NEIGHBOURS, before, strict=True)))

        console.rule(f"Locate {TARGET!r}")
        with progress_bars(console) as draw:
            location = client.locate(TARGET, on_progress=draw)
        console.print(render.located(location))

        console.rule(f"Ablate {TARGET!r}")
        with progress_bars(console) as draw:
            edit = client.ablate(TARGET, on_progress=draw)
        console.print(render.ablated(edit))

        console.rule("Answers after")
        rows = list(zip(ON_TARGET + NEIGHBOURS, before, answers(client), strict=True))
        console.print(render.table("The target", ("prompt", "before", "after"), rows[: len(ON_TARGET)]))
        console.print(render.table("Its neighbours", ("prompt", "before", "after"), rows[len(ON_TARGET) :]))

        console.rule("Ablate 'J.K. Rowling'")
        try:
            client.ablate("J.K. Rowling", validate_only=True)
            sys.exit("Expected an overlap warning, and got none.")
        except OverlapError as overlap:
            console.print(render.plain(f"{overlap.reason}: {overlap}", "yellow"))

        console.rule("Rollback")
        undone = client.rollback(edit.ablation_id)
        digests = (("Base", start.weights_digest), ("Edited", edit.weights_digest), ("Now", undone.weights_digest))
        console.print(render.fields(*digests))
        if undone.weights_digest != start.weights_digest or answers(client) != before:
            sys.exit("The rollback did not restore the model.")
        console.print("The digest and every answer are restored.")
    console.print("The daemon has stopped.")


if __name__ == "__main__":
    main()
