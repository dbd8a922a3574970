"""Selectors, from text to devices. Everything in this package is pure.

`parse` reads the text into `terms`. `match` takes a term to its candidates, and `pick` chooses
among those by their load.
"""
