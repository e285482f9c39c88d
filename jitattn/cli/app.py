"""The tree of commands. Each imports torch, yaml or filelock only when it runs, so `doctor` needs none."""

import logging
from typing import Annotated

import typer

import jitattn
from jitattn.cli import cache, comfyui, commands, gpu, run, transfer, tune
from jitattn.cli.common import new_app, say
from jitattn.cli.strict import StrictCommand

app = new_app("Compile attention kernels ahead of time, and look after their cache.")
for command in (commands.warmup, commands.check, commands.shapes, commands.doctor):
    app.command(cls=StrictCommand)(command)
app.command(cls=StrictCommand, context_settings=run.SETTINGS)(run.run)
for on_gpu in (tune.tune, gpu.selftest, gpu.bench):
    app.command(cls=StrictCommand)(on_gpu)
app.command(cls=StrictCommand)(comfyui.comfyui)

cache_app = new_app("Inspect, trim, sign and move the cache.")
for upkeep in (cache.ls, cache.verify, cache.gc, cache.sign, cache.soak):
    cache_app.command(cls=StrictCommand)(upkeep)
for move in (transfer.export, transfer.import_, transfer.push, transfer.pull):
    cache_app.command(move.__name__.rstrip("_"), cls=StrictCommand)(move)
app.add_typer(cache_app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"jitattn {jitattn.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Log misses and compiler output.")] = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    logging.getLogger("jitattn").setLevel(logging.INFO if verbose else logging.WARNING)
