"""What we know of the models of `transformers` and `peft`: their plans, names and files.

Nothing here imports either library unless the model comes from it.
"""
