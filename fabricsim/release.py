"""The number of this release, which the build reads from here."""

VERSION = "0.1.0"
