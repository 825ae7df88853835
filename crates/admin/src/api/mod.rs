//! The routes under `/api`, and their description in OpenAPI, which is made from the same code.

mod broker;
mod description;
mod destinations;
mod links;
mod messages;
mod messaging;

use axum::http::{Method, StatusCode};
use axum::routing::{any, get};
use axum::{Extension, Json};
use utoipa::openapi::path::Operation;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::error::Problem;
use super::extract::OfSubscription;
use super::{Context, Error, inputs, metrics};

const DESCRIPTION_PATH: &str = "/api/openapi.json";

type Routes = OpenApiRouter<Context>;
type Answer<T> = Result<Json<T>, Error>;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "FerryMQ", description = "Times are milliseconds since 1970, and sizes are bytes."),
    components(schemas(Problem)),
    security((), ("basic" = []))
)]
struct Description;

pub(super) fn routes(context: &Context) -> axum::Router<Context> {
    let either = || destinations::of_either().merge(messages::routes());
    let queues = destinations::of_queues().merge(either()).merge(messaging::of_queues());
    let subscriptions = destinations::of_subscriptions().merge(either());
    let topics = destinations::of_topics().merge(messaging::of_topics());
    let mut all = Routes::with_openapi(<Description as utoipa::OpenApi>::openapi())
        .merge(broker::routes())
        .merge(links::routes())
        .routes(routes!(metrics::metrics));
    for (name, mut family) in [
        ("queues", queues),
        ("subscriptions", subscriptions.layer(Extension(OfSubscription))),
        ("topics", topics),
        ("receipts", messaging::of_receipts()),
    ] {
        for operation in operations(&mut family) {
            // Queues and subscriptions share handlers, and each operation needs an id of its own.
            operation.operation_id.iter_mut().for_each(|id| *id = format!("{name}_{id}"));
            operation.tags = Some(vec![name.into()]);
        }
        all = all.nest(&format!("/api/{name}"), family);
    }
    let problem = Content::new(Some(Ref::from_schema_name("Problem")));
    let failure = ResponseBuilder::new().description("Why it failed");
    let failure = failure.content("application/json", problem).build();
    for operation in operations(&mut all) {
        operation.responses.responses.insert("default".into(), failure.clone().into());
    }
    let (routes, mut description) = all.split_for_parts();
    description.info.license = None;
    let basic = SecurityScheme::Http(Http::new(HttpAuthScheme::Basic));
    description.components.get_or_insert_default().add_security_scheme("basic", basic);
    let inputs = description::inputs(DESCRIPTION_PATH, &description);
    inputs::enforce(routes.route(DESCRIPTION_PATH, get(Json(description))), context, inputs)
        .route("/api/{*unknown}", any(no_such_path))
        .method_not_allowed_fallback(no_such_method)
}

fn operations(routes: &mut Routes) -> impl Iterator<Item = &mut Operation> {
    let paths = routes.get_openapi_mut().paths.paths.values_mut();
    paths.flat_map(|it| [&mut it.get, &mut it.put, &mut it.post, &mut it.delete]).flatten()
}

async fn no_such_path() -> Error {
    let reason = "there is no such path: /api/openapi.json lists them, and a / in a name is %2F";
    Error::new(StatusCode::NOT_FOUND, reason)
}

async fn no_such_method(method: Method) -> Error {
    let reason = format!("this path takes no {method}: the Allow header says what it does take");
    Error::new(StatusCode::METHOD_NOT_ALLOWED, reason)
}
