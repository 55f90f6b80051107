"""The `moetune` command."""
