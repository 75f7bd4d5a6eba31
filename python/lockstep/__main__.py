"""Runs a script as one rank, after the package has joined the job. lockstep-run starts this."""

import os
import runpy
import sys

if len(sys.argv) < 2:
    sys.exit("usage: python -m lockstep SCRIPT [ARG…]. To start several ranks, use lockstep-run.")
del sys.argv[0]
sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
