"""A `sudo` that drops the environment, as the real one does, and has no terminal to ask on."""

import os
import sys

if __name__ == "__main__":
    if sys.argv[1] != "-n":
        sys.exit("sudo: a terminal is required to read the password")
    kept = {name: os.environ[name] for name in ("PATH", "HOME")}
    os.execvpe(sys.argv[2], sys.argv[2:], kept | {"SUDO_USER": "user"})
