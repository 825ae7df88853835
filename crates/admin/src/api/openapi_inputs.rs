//! Reads what each route accepts from the OpenAPI document, so that the two cannot disagree.

use axum::http::Method;
use serde_json::Value;
use utoipa::openapi::OpenApi;

use crate::inputs::{BodyFormat, RouteInputs};

/// Returns the inputs of every operation in `document`, and of the route at `own_path` that serves
/// the document.
pub(super) fn inputs(own_path: &str, document: &OpenApi) -> Vec<RouteInputs> {
    let document = serde_json::to_value(document).expect("the OpenAPI document serializes as JSON");
    let mut all = vec![RouteInputs {
        method: Method::GET,
        path: own_path.into(),
        needs_login: false,
        parameters: Vec::new(),
        body: BodyFormat::Json,
        fields: Vec::new(),
    }];
    for (path, operations) in entries(&document["paths"]) {
        for (method, operation) in entries(operations) {
            all.push(operation_inputs(&document, method, path, operation));
        }
    }
    all
}

fn operation_inputs(document: &Value, method: &str, path: &str, operation: &Value) -> RouteInputs {
    let content = &operation["requestBody"]["content"];
    let schema = &content["application/json"]["schema"];
    // The schema of an optional body is a choice between null and a reference.
    let mut choices = schema["oneOf"].as_array().into_iter().flatten().chain([schema]);
    let schema = choices
        .find_map(|choice| choice["$ref"].as_str())
        .and_then(|reference| document.pointer(reference.strip_prefix('#')?))
        .unwrap_or(&Value::Null);
    let parameters = (operation["parameters"].as_array().into_iter().flatten())
        .filter(|parameter| parameter["in"] == "query")
        .filter_map(|parameter| parameter["name"].as_str().map(String::from));
    RouteInputs {
        method: method
            .to_uppercase()
            .parse()
            .expect("each key of an OpenAPI path item is an HTTP method"),
        path: path.into(),
        // Only the health probes override the document's security requirement.
        needs_login: operation["security"].is_null(),
        parameters: parameters.collect(),
        body: if content["*/*"].is_null() { BodyFormat::Json } else { BodyFormat::Message },
        fields: entries(&schema["properties"]).map(|(name, _)| name.clone()).collect(),
    }
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}
