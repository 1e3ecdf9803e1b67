"""What is kept in Redis. Every key has a TTL, and nothing here is needed for a correct result."""
