"""gunicorn with gevent workers."""
