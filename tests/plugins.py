"""Plugins that are found by their entry points, in a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def install(site, name, source):
    """Lays a one-module plugin out in the folder `site`, as pip would."""
    (site / f"plugin_{name}.py").write_text(source)
    info = site / f"plugin_{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: plugin_{name}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[dispatcher]\n{name} = plugin_{name}\n")
    return site


def python(site, *arguments):
    path = os.pathsep.join([str(site), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=site, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
