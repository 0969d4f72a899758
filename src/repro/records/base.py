"""The base of every record, and the field types that decide how values are written."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, SerializationInfo


def _scrubbed(value: Any, info: SerializationInfo) -> Any:
    if isinstance(value, str):
        return info.context["scrub"](value) if info.context else value
    if isinstance(value, list | tuple):
        return [_scrubbed(item, info) for item in value]
    if isinstance(value, dict):
        return {_scrubbed(key, info): _scrubbed(item, info) for key, item in value.items()}
    return value


# Free text, and free JSON. Saving passes each string through `context["scrub"]`.
Text = Annotated[str, PlainSerializer(_scrubbed, return_type=str)]
Value = Annotated[Any, PlainSerializer(_scrubbed)]
Seconds = Annotated[float, PlainSerializer(lambda s: round(s, 6), return_type=float)]


class Record(BaseModel):
    # Building every validator at import would slow each command that needs only a few.
    model_config = ConfigDict(defer_build=True)
