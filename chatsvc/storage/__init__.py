"""SQL decides, Redis accelerates: the record is in the database, and Redis can vanish at any moment."""
