"""`ChatSvc`, the Flask extension and Python API."""
