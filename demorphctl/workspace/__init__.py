"""The workspace: one directory and one database that hold all casework data of an office."""
