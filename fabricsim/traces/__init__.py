"""The trace format, and a sub-package for each importer."""
