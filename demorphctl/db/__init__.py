"""The database schema, its migrations, and the stored forms of ids, hashes and timestamps."""
