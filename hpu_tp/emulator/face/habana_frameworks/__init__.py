"""The hpu_tp emulator under the names of Intel's package. This is not Intel software."""
