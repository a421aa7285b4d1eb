"""Values. Nothing here does I/O; the public names are exported from `perdure`."""
