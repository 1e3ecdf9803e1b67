"""Who is calling: tokens, an identity provider's keys, and guests."""
