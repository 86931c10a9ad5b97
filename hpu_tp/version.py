"""Apart from the package's root, which imports the modules that need it."""

VERSION = "0.1.0"
