"""What the SQL stores are built on: connections, tables, migrations and paging."""
