"""Turns a fault into a report: its line, names, values, hints and trace."""
