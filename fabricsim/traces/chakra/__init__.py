"""The importer and exporter of MLCommons Chakra traces."""
