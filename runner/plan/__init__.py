"""From the command line and config files to validated cells. It starts nothing and writes nothing."""
