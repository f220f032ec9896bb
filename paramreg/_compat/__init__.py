"""Keeps the import paths and the pickles of earlier releases working.

To move or rename something that a release exported or pickled, add a line to ``moved.py``.
"""
