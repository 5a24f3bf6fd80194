"""`megatrain export`."""

import logging
from pathlib import Path

import click


@click.command()
@click.argument("checkpoint", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--averaged", is_flag=True, help="Take the moving average of training.ema.")
@click.option(
    "--stored-names",
    is_flag=True,
    help="Use the names and shapes of save_pretrained, which serving engines read.",
)
def export(checkpoint: Path, out: Path, averaged: bool, stored_names: bool) -> None:
    """Write the whole weights of CHECKPOINT to OUT as safetensors.

    CHECKPOINT is a save_dir, or one of the global_step folders in it. OUT is a file if it ends in
    .safetensors; otherwise it is a folder, which also gets the model's config and tokenizer.
    """
    from megatrain.checkpoint import export_checkpoint

    logging.basicConfig(format="megatrain: %(message)s")
    exported = export_checkpoint(checkpoint, out, averaged, stored_names)
    click.echo(f"Exported the weights of {exported.path} to {out}")
