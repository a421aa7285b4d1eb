"""The PostgreSQL store: one database, shared by any number of processes on any number of machines."""
