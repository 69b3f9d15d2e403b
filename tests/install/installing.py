"""Commands as a user would type them, with nothing of this checkout on Python's path."""

import os
import subprocess


def call(*command, cwd=None, check=True, **env):
    env = os.environ | {"PYTHONPATH": "", "IPYCUDAGUARD_NO_LABEXTENSION": ""} | env
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr
