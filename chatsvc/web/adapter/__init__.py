"""What the protocols of other products share: reading their requests, and walking through an answer."""
