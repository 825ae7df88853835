"""Validates the description of the HTTP API against the OpenAPI specification."""

import json

from openapi_spec_validator import OpenAPIV31SpecValidator


def validation_errors(document: dict) -> list[str]:
    return [error.message for error in OpenAPIV31SpecValidator(document).iter_errors()]


def test_the_document_is_valid_openapi(broker):
    document = json.loads(broker.get("/api/openapi.json"))
    assert validation_errors(document) == []

    # Removing a required description proves that the validator can fail.
    del document["paths"]["/api/queues"]["get"]["responses"]["200"]["description"]
    assert validation_errors(document) != []
