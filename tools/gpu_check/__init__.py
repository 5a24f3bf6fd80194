"""`tools/gpu-check`. `checks` lists what is checked, and `main` runs that list."""
