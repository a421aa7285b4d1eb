"""The workflow as a program: a function that is replayed from its journal."""
