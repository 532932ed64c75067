"""Turns the command line and config files into validated cells. It starts nothing and writes nothing."""
