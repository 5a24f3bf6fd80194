"""An `srun` over ssh: it copies its input to every task, and labels and breaks their lines.

It refuses what SLURM 24.11's refuses, of the flags that it knows.
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
import threading
from contextlib import suppress

LONGEST_LINE = 1024
VALUES = {
    "--ntasks": r"\d+",
    "--nodes": r"\d+",
    "--ntasks-per-node": r"\d+",
    "--nodelist": r".+",
    "--distribution": "arbitrary|block|cyclic",
    "--cpu-bind": "none|cores|threads|sockets",
    "--mpi": "none|pmi2",
    "--input": "all|none",
    "--kill-on-bad-exit": "0|1|",
    "--export": "ALL|NONE",
    **dict.fromkeys(["--whole", "--overlap", "--label"], ""),
}


def refusal(options):
    for flag, value in options.items():
        if flag not in VALUES or not re.fullmatch(VALUES[flag], value):
            return f"unrecognized option or value in {flag}={value}"
    if options.get("--distribution") == "arbitrary":
        listed = len(options["--nodelist"].split(",")) if "--nodelist" in options else 0
        if "--nodes" in options:
            return "--nodes is incompatible with --distribution=arbitrary"
        if int(options.get("--ntasks", listed)) != listed:
            return f"{options['--ntasks']} tasks, but a list of {listed} nodes"
    return None


def copy_input(tasks):
    while data := os.read(0, 1 << 16):
        for task in tasks:
            with suppress(OSError):
                task.stdin.write(data)
                task.stdin.flush()
    for task in tasks:
        with suppress(OSError):
            task.stdin.close()


def copy_output(number, task):
    while line := task.stdout.readline(LONGEST_LINE):
        with suppress(OSError):
            os.write(1, b"%d: %s\n" % (number, line.removesuffix(b"\n")))


if __name__ == "__main__":
    flags = list(itertools.takewhile(lambda word: word.startswith("--"), sys.argv[1:]))
    options = dict(flag.partition("=")[::2] for flag in flags)
    if reason := refusal(options):
        sys.exit(f"srun: error: {reason}")
    assert "--label" in options and options["--input"] == "all"
    command = shlex.join(sys.argv[1 + len(flags) :])
    tasks = [
        subprocess.Popen(
            ["ssh", node, f"SLURM_PROCID={number} exec {command}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        for number, node in enumerate(options["--nodelist"].split(","))
    ]
    threading.Thread(target=copy_input, args=(tasks,), daemon=True).start()
    readers = [threading.Thread(target=copy_output, args=pair) for pair in enumerate(tasks)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join()
    os._exit(max(task.wait() for task in tasks))
