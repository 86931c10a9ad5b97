"""The Communicator and the scheduling features built on it."""
