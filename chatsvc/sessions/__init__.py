"""What users do with whole sessions: create, list, change, fork, import into and delete."""
