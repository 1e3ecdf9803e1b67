"""Reads request bodies."""

import json
from typing import Any

from flask import Request
from werkzeug.exceptions import RequestEntityTooLarge

from chatsvc.errors import MalformedRequest


class JsonRequest(Request):
    def get_data(self, *options: Any, **named: Any) -> Any:
        data = super().get_data(*options, **named)
        # A chunked body has no length to check beforehand, and is cut off at the limit.
        if self.content_length is None and len(data) == self.max_content_length:
            raise RequestEntityTooLarge
        return data

    def get_json(self, force: bool = False, silent: bool = False, cache: bool = True) -> Any:
        """A JSON object, whatever the Content-Type says; an empty body is an empty object. Never silent."""
        data = self.get_data()
        try:
            body = json.loads(data) if data.strip() else {}
        except UnicodeDecodeError:
            raise MalformedRequest("body: it is not UTF-8.") from None
        except ValueError as error:
            raise MalformedRequest(f"body: it is not valid JSON: {error}.") from None
        except RecursionError:
            raise MalformedRequest("body: it is nested too deeply.") from None
        if not isinstance(body, dict):
            raise MalformedRequest("body: it should be a JSON object.")
        return body
