"""Code that also runs in a bare interpreter of its own.

It imports only the standard library and, by relative name, its neighbours, so that such a process starts at once.
"""
