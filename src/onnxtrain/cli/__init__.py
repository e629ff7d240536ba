"""The command line: arguments and display, no logic."""
