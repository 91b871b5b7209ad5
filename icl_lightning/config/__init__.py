"""Settings as plain data: read, merged, migrated, checked against an allow-list, and built into objects."""
