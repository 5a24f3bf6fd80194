"""The parts of tools/zoo."""
