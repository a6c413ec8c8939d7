"""The command-line interface: parse options, call the library and print results."""
