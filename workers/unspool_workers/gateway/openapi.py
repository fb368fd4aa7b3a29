"""The OpenAPI document, made from the table of routes and the structs."""

from http import HTTPStatus
from importlib.metadata import version
from typing import Any

from msgspec.structs import fields
from starlette.routing import compile_path

from unspool_schemas import Job
from unspool_schemas.wire_schema import schema_components
from unspool_workers.dialects.openai_chat.errors import ErrorBody
from unspool_workers.gateway.routes import DIALECTS, JSON, OPERATIONS, Operation, dialect_at

_REFERENCE = "#/components/schemas/{name}"
_SECURITY: dict[str, list[dict[str, list[str]]]] = {
    "key": [{"key": []}, {"x-api-key": []}],
    "key or token": [{"key": []}, {"x-api-key": []}, {"token": []}],
    "nothing": [],
}


def openapi_document() -> dict[str, Any]:
    replies = (kind for op in OPERATIONS for by in op.replies.values() for kind in by.values())
    bodies = (op.body for op in OPERATIONS if op.body)
    kinds = [Job, ErrorBody, *bodies, *(dialect.error_type for dialect in DIALECTS), *replies]
    references, components = schema_components(kinds, _REFERENCE)
    schemas = dict(zip(kinds, references, strict=True))
    for dialect in DIALECTS:
        components = dialect.request_schemas(_REFERENCE) | components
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
                "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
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

    dialect, of_errors = op.dialect, dialect_at(op.pattern)
    described: dict[str, Any] = {
        "operationId": dialect.operation_id if dialect else op.handler.__name__,
        "summary": dialect.summary if dialect else op.handler.__doc__,
        "security": _SECURITY[op.needs],
        "parameters": [
            {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
            for name, place in places.items()
        ],
        "responses": {
            str(status): response(HTTPStatus(status).phrase, kinds)
            for status, kinds in op.replies.items()
        }
        | {
            "default": response(
                "An error", {JSON: of_errors.error_type if of_errors else ErrorBody}
            )
        },
    }
    body = schemas[op.body] if op.body else None
    if dialect:
        body = {"$ref": _REFERENCE.format(name=dialect.request_name)}
    if body:
        # A struct whose fields all have defaults may be left out.
        is_required = dialect is not None or any(f.required for f in fields(op.body))
        described["requestBody"] = {"required": is_required, "content": {JSON: {"schema": body}}}
    return described
