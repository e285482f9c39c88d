"""The built-in operators, a folder each. Planning imports only their `config.py`, which needs no torch."""
