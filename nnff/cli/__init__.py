"""The command line: it parses arguments, calls the Python API and formats results."""
