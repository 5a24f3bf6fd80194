"""The program that runs on each host of a job: it checks the host, and runs its ranks.

It obeys only its standard input, and ends everything that it started when that closes or falls
silent. It imports neither torch nor the config, so it starts in a moment.
"""
