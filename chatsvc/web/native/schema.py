"""The base class of every response body."""

from pydantic import BaseModel, ConfigDict


class Schema(BaseModel):
    """A response body. `model_validate` fills it from the attributes of a domain object."""

    model_config = ConfigDict(
        from_attributes=True, use_attribute_docstrings=True, json_schema_serialization_defaults_required=True
    )
