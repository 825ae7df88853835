//! The routes under `/api`, the metrics and the health probes. The OpenAPI document is generated
//! from the same handlers, and their doc comments are its descriptions.

mod broker;
mod destinations;
mod jobs;
mod links;
mod messages;
mod openapi_inputs;
mod reasons;
mod reload;
mod replicas;
mod schedules;
mod send_receive;
mod transactions;
mod types;

use axum::http::{Method, StatusCode};
use axum::routing::{any, get};
use axum::{Extension, Json};
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::routes;

use self::types::Routes;
use crate::context::Context;
use crate::error::{Error, Problem};
use crate::extract::SubscriptionRoute;
use crate::{inputs, metrics};

const OPENAPI_PATH: &str = "/api/openapi.json";

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "FerryMQ",
        description = "Times are milliseconds since 1970, and sizes are bytes."),
    components(schemas(Problem)),
    security((), ("basic" = []), ("bearer" = []))
)]
struct ApiDoc;

/// Returns the API's routes, including the one that serves the OpenAPI document.
pub(super) fn routes(context: &Context) -> axum::Router<Context> {
    let shared = || destinations::shared_routes().merge(messages::routes());
    let queues = destinations::queue_routes().merge(shared()).merge(send_receive::queue_routes());
    let queues = queues.merge(reasons::queue_routes());
    let subscriptions = destinations::subscription_routes().merge(shared());
    let topics = destinations::topic_routes().merge(send_receive::topic_routes());
    let mut all = Routes::with_openapi(<ApiDoc as utoipa::OpenApi>::openapi())
        .merge(broker::routes())
        .merge(jobs::routes())
        .merge(links::routes())
        .merge(reasons::routes())
        .merge(reload::routes())
        .merge(replicas::routes())
        .merge(schedules::routes())
        .merge(transactions::routes())
        .routes(routes!(metrics::metrics));
    for (name, mut group) in [
        ("queues", queues),
        ("subscriptions", subscriptions.layer(Extension(SubscriptionRoute))),
        ("topics", topics),
        ("receipts", send_receive::receipt_routes()),
    ] {
        for operation in operations(&mut group) {
            // Queues and subscriptions share handlers, but OpenAPI requires unique operation ids.
            operation.operation_id.iter_mut().for_each(|id| *id = format!("{name}_{id}"));
            operation.tags = Some(vec![name.into()]);
        }
        all = all.nest(&format!("/api/{name}"), group);
    }
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let failure = ResponseBuilder::new().description("The reason why the request failed");
    let failure = failure.content("application/json", problem).build();
    for operation in operations(&mut all) {
        operation.responses.responses.insert("default".into(), failure.clone().into());
    }
    let (routes, mut description) = all.split_for_parts();
    description.info.license = None;
    for (name, scheme) in [("basic", HttpAuthScheme::Basic), ("bearer", HttpAuthScheme::Bearer)] {
        let scheme = SecurityScheme::Http(Http::new(scheme));
        description.components.get_or_insert_default().add_security_scheme(name, scheme);
    }
    let inputs = openapi_inputs::inputs(OPENAPI_PATH, &description);
    inputs::enforce(routes.route(OPENAPI_PATH, get(Json(description))), context, inputs)
        .route("/api/{*unknown}", any(no_such_path))
        .method_not_allowed_fallback(no_such_method)
}

fn operations(routes: &mut Routes) -> impl Iterator<Item = &mut Operation> {
    let paths = routes.get_openapi_mut().paths.paths.values_mut();
    paths
        .flat_map(|path| [&mut path.get, &mut path.put, &mut path.post, &mut path.delete])
        .flatten()
}

async fn no_such_path() -> Error {
    let reason = "there is no such path: /api/openapi.json lists them, and a / in a name is %2F";
    Error::new(StatusCode::NOT_FOUND, reason)
}

async fn no_such_method(method: Method) -> Error {
    let reason = format!("this path takes no {method}: the Allow header says what it does take");
    Error::new(StatusCode::METHOD_NOT_ALLOWED, reason)
}
