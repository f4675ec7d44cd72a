"""kvbaton's version. It is not read from the package's metadata, which a mere checkout does not have."""

VERSION = "0.1.0"
