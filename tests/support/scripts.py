"""Runs Python scripts as a user would."""

import sys
import textwrap
from pathlib import Path

from jobs import BUILD, LOCKSTEP_RUN, SOURCE, run, start

SCRIPTS = SOURCE / "tests/python/scripts"
ON_RANKS = SOURCE / "tests/python/on_ranks"
WITH_PACKAGE = {"PYTHONPATH": BUILD / "python", "LOCKSTEP_PYTHON": sys.executable}
HEADER = """\
import os, random, sys, time
import torch
from torch import nn
import lockstep
rank = lockstep.group.rank
"""


def write_script(folder: Path, body: str) -> Path:
    path = folder / "train.py"
    path.write_text(HEADER + textwrap.dedent(body))
    return path


def line_of(script: Path, text: str) -> str:
    """As messages name it."""
    lines = script.read_text().splitlines()
    return f"{script}:{next(at for at, line in enumerate(lines, 1) if text in line)}"


def launch(ranks, script, *arguments, env=None, **options):
    command = LOCKSTEP_RUN, "-n", ranks, script, *arguments
    return run(*command, env=WITH_PACKAGE | (env or {}), **options)


def start_launch(ranks, script, **options):
    return start(LOCKSTEP_RUN, "-n", ranks, script, env=WITH_PACKAGE, **options)


def python(*arguments, env=None, **options):
    return run(sys.executable, *arguments, env=WITH_PACKAGE | (env or {}), **options)


def ported(script: Path, folder: Path) -> Path:
    """A script for nn.DataParallel, with the edit that the README shows."""
    text = script.read_text()
    assert text.count("nn.DataParallel(") == 1
    path = folder / script.name
    path.write_text(
        "import lockstep\n" + text.replace("nn.DataParallel(", "lockstep.DataParallel(")
    )
    return path
