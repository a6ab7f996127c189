import json
import os
import subprocess
import sys

import pytest


def vlops(*args, expect=0, **options):
    """Run the command as a user would, and check its exit code."""
    command = [sys.executable, "-m", "vlops", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr and "nanobind" not in done.stderr, done.stderr
    return done


def vlops_json(*args, **options):
    return json.loads(vlops(*args, "--json", **options).stdout)


def require(found, program):
    """Skip for want of a system program, except in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found
