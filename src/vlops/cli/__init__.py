"""The command line: it parses and prints, and the library does the rest."""
