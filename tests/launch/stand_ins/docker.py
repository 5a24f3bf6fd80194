"""A `docker` that takes only documented flags, and runs the command with an image's bare
environment. A container is a file in ~/containers; each call is logged in ~/docker.jsonl."""

import argparse
import csv
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def matching(pattern):
    def check(text):
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"invalid argument {text!r}")
        return text

    return check


def mount(text):
    fields = dict(field.split("=", 1) for field in next(csv.reader([text], strict=True)))
    if fields.keys() != {"type", "source", "target"} or fields["type"] != "bind":
        raise argparse.ArgumentTypeError(f"invalid mount {text!r}")
    return fields["source"], fields["target"]


def parse():
    parser = argparse.ArgumentParser("docker", allow_abbrev=False)
    commands = parser.add_subparsers(dest="action", required=True)
    remove = commands.add_parser("rm", allow_abbrev=False)
    remove.add_argument("--force", action="store_true")
    remove.add_argument("name")
    run = commands.add_parser("run", allow_abbrev=False)
    for flag in ("--rm", "--interactive", "--init"):
        run.add_argument(flag, action="store_true")
    run.add_argument("--name", type=matching(r"[a-zA-Z0-9][a-zA-Z0-9_.-]+"), required=True)
    run.add_argument("--network", choices=["bridge", "host", "none"])
    run.add_argument("--ipc", choices=["host", "private", "shareable"])
    run.add_argument("--gpus", choices=["all"])
    run.add_argument("--cap-add", choices=["IPC_LOCK"])
    run.add_argument("--device", type=matching("/dev/.+"))
    run.add_argument("--ulimit", type=matching(r"(memlock|stack)=-?\d+"), action="append")
    run.add_argument("--workdir", type=matching("/.*"), default="/")
    run.add_argument("--mount", type=mount, action="append", default=[])
    run.add_argument("image", type=matching(r"[a-z0-9][a-z0-9._/-]*(:[\w.-]+)?"))
    run.add_argument("command", nargs=argparse.REMAINDER)
    return parser.parse_args()


def refuse(reason):
    print(f"docker: Error response from daemon: {reason}", file=sys.stderr)
    sys.exit(125)


def run(call, container):
    for source, _ in call.mount:
        if not os.path.exists(source):
            refuse(f"bind source path does not exist: {source}")
    if container.exists():
        refuse(f"the container name {call.name} is already in use")
    # As under a real engine, the container is no child to be killed with its client.
    process = subprocess.Popen(
        call.command,
        cwd=call.workdir,
        env={"PATH": os.environ["PATH"]},
        stdin=None if call.interactive else subprocess.DEVNULL,
        start_new_session=True,
    )
    container.write_text(str(process.pid))
    status = process.wait()
    if call.rm:
        container.unlink(missing_ok=True)
    sys.exit(status)


def remove(call, container):
    if container.exists():
        if not call.force:
            refuse("cannot remove a running container")
        with suppress(ProcessLookupError):
            os.kill(int(container.read_text()), signal.SIGKILL)
        container.unlink()


if __name__ == "__main__":
    call = parse()
    home = Path(os.environ["HOME"])
    (home / "containers").mkdir(exist_ok=True)
    with open(home / "docker.jsonl", "a") as log:
        log.write(json.dumps(vars(call) | {"sudo": "SUDO_USER" in os.environ}) + "\n")
    {"run": run, "rm": remove}[call.action](call, home / "containers" / call.name)
