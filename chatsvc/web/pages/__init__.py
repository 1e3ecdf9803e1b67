"""The chat page, the admin console and the API's documentation. Their files are in `web/static`."""
