"""`jitattn comfyui`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from jitattn.cli.common import Json, finish

# It only imports the node, so upgrading the package upgrades that too. Not jitattn.py, which would shadow the
# package once another node put this folder on the path.
_NAME = "jitattn_sol_attn.py"
_LOADER = '''"""Written by `jitattn comfyui`. Delete this file to remove the node."""

from jitattn.integrations.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]
'''


def comfyui(
    folder: Annotated[
        str, typer.Argument(metavar="FOLDER", help="ComfyUI's folder, which holds custom_nodes.")
    ],
    as_json: Json = False,
) -> None:
    """Add the Sol-Attn nodes to a ComfyUI that runs in this Python environment."""
    root = Path(os.path.expanduser(folder)).absolute()
    nodes = root if root.name == "custom_nodes" else root / "custom_nodes"
    if not folder.strip() or not nodes.is_dir():
        raise ValueError(f"FOLDER must be ComfyUI's folder, which holds custom_nodes, got {folder!r}")
    path = nodes / _NAME
    try:
        with open(path, "x") as stream:  # which follows no link
            stream.write(_LOADER)
    except FileExistsError:
        if not path.is_file() or path.stat().st_size != len(_LOADER) or path.read_bytes() != _LOADER.encode():
            raise ValueError(f"{path} exists and is not what this command writes: move it away") from None
    finish({"path": str(path)}, [f"Wrote {path}. Restart ComfyUI to load the nodes."], as_json)
