"""The subcommand that serves the web console and the HTTP gateway."""

from typing import Annotated

import typer
from typer import Option

from resect.errors import ResectError

app = typer.Typer()

DEFAULT_LISTEN = "127.0.0.1:8765"


@app.command()
def console(
    context: typer.Context,
    listen: Annotated[
        str, Option(envvar="RESECT_CONSOLE_LISTEN", help="HOST:PORT, on loopback. Port 0 takes a free one.")
    ] = DEFAULT_LISTEN,
) -> None:
    """Serve the web console, and every RPC as JSON over HTTP."""
    # Imported here, so that no other subcommand waits for a web server to load.
    from resect.console.server import serve

    try:
        serve(listen, context.obj.address, context.obj.timeout, typer.echo)
    except ResectError as error:
        typer.secho(f"{error.reason}: {error}", fg="red", err=True)
        raise typer.Exit(1) from None
