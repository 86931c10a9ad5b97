"""The torch hooks that turn a running program into events."""
