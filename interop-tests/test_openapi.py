"""The description of the HTTP API, checked against the OpenAPI specification."""

import json

from openapi_spec_validator import OpenAPIV31SpecValidator


def faults(document: dict) -> list[str]:
    return [error.message for error in OpenAPIV31SpecValidator(document).iter_errors()]


def test_the_document_is_valid_openapi(broker):
    document = json.loads(broker.get("/api/openapi.json"))
    assert faults(document) == []

    # The validator does notice a response that lacks its description.
    del document["paths"]["/api/queues"]["get"]["responses"]["200"]["description"]
    assert faults(document) != []
