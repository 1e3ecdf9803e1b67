"""Where version 0.1.0 had `migrate`, for programs that embed it. New code calls `Service.migrate`."""

from chatsvc.storage.sql.migration import migrate

__all__ = ["migrate"]
