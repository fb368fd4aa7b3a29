"""The OpenAPI document, made from the table of routes and the structs."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec
from starlette.routing import compile_path

from unspool_schemas import Job
from unspool_workers.dialects.choices import MAX_CHOICES
from unspool_workers.dialects.errors import ErrorBody
from unspool_workers.gateway.relay import Streaming, create_chat_completion
from unspool_workers.gateway.routes import JSON, OPERATIONS, Operation

_SECURITY: dict[str, list[dict[str, list[str]]]] = {
    "key": [{"key": []}],
    "key or token": [{"key": []}, {"token": []}],
    "nothing": [],
}


def openapi_document() -> dict[str, Any]:
    replies = (kind for op in OPERATIONS for by in op.replies.values() for kind in by.values())
    kinds = [Job, Streaming, ErrorBody, *replies]
    references, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, references, strict=True))
    # Not closed, as a job is: OpenAI's clients send other spellings, and fields that are ignored.
    components["ChatRequest"] = {
        "type": "object",
        "required": components["Job"]["required"],
        "properties": components["Job"]["properties"]
        | components.pop("Streaming")["properties"]
        | {"n": {"type": "integer", "minimum": 1, "maximum": MAX_CHOICES}},
    }
    paths: dict[str, dict[str, Any]] = {}
    for op in OPERATIONS:
        _, path, in_path = compile_path(op.pattern)
        places = dict.fromkeys(in_path, "path") | op.parameters
        paths.setdefault(path, {})[op.method.lower()] = _describe(op, places, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "unspool", "version": version("unspool")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                "key": {"type": "http", "scheme": "bearer"},
                "token": {"type": "apiKey", "in": "query", "name": "token"},
            },
        },
    }


def _describe(
    op: Operation, places: dict[str, str], schemas: dict[Any, dict[str, Any]]
) -> dict[str, Any]:
    def response(description: str, kinds: dict[str, Any]) -> dict[str, Any]:
        content = {media: {"schema": schemas[kind]} for media, kind in kinds.items()}
        return {"description": description, "content": content}

    described: dict[str, Any] = {
        "operationId": op.handler.__name__,
        "summary": op.handler.__doc__,
        "security": _SECURITY[op.needs],
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ],
        "responses": {
            str(status): response(HTTPStatus(status).phrase, kinds)
            for status, kinds in op.replies.items()
        }
        | {"default": response("An error", {JSON: ErrorBody})},
    }
    if op.body:
        schema = schemas[op.body]
        if op.handler is create_chat_completion:
            schema = {"$ref": "#/components/schemas/ChatRequest"}
        described["requestBody"] = {"required": True, "content": {JSON: {"schema": schema}}}
    return described
