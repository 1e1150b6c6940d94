"""Runs a guide's commands as its reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def follow(guide, folder, replacements=()):
    """Run its `sh` blocks in one shell, and return what each printed.

    `replacements` maps text of the commands to a stand-in, such as a smaller model's name.
    """
    text = (REPOSITORY / "docs" / "guides" / f"{guide}.md").read_text("utf-8")
    blocks = re.findall(r"^```sh\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    script = "printf '\\f'\n".join(blocks)
    for old, new in dict(replacements).items():
        assert old in script, f"the guide no longer has {old!r}"
        script = script.replace(old, new)
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout[-3000:]
    return done.stdout.split("\f")
