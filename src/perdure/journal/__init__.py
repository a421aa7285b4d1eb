"""The journal: entries, the transcript that they fold into, and what to do next. Nothing here does I/O."""
