"""OpenAI's protocols over chatsvc's sessions. The JWT is the API key, and a profile is the `model`."""
