"""The `devsel` command."""
