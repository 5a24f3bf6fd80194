"""Starting a job and seeing it end. Nothing here imports torch.

The launcher turns a config and its hosts into a `plan`. A `runner` starts one `agent` on each
host, and `connections` carries messages over the agents' standard input and output. After the
`preflight` check each agent starts its ranks, and the `supervisor` follows them to a verdict.
A job on this machine alone is the same thing with one agent.
"""
