"""Runs pytest on every rank. Each case compares a wrapped model with a plain copy of it."""

import sys
import tempfile

import lockstep
import pytest

if lockstep.group.rank > 0:
    sys.stdout = sys.stderr
with tempfile.TemporaryDirectory() as own:
    options = ["-x", "-q", "-s", "--tb=short", "-p", "no:cacheprovider", "--basetemp", own]
    sys.exit(pytest.main([*options, *sys.argv[1:]]))
