//! The API routes that send, receive and settle messages, so that any HTTP client can be a producer
//! or a consumer.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use ferrymq_jms::{Address, Kind, Outcome, Tag};
use ferrymq_router::manage::Manager;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use super::destinations::TopicAndName;
use super::types::Routes;
use crate::context::Context;
use crate::error::Error;
use crate::extract::{NameParam, PathParams, QueryParams};
use crate::inputs::decode_pairs;
use crate::leases::ReceiveRequest;
use crate::message::MessageView;
use crate::names;
use crate::response::json_with_permit;
use crate::selection::parse_selector;
use crate::send::{Content, SendOutcome, send};

const DEFAULT_LEASE: Duration = Duration::from_secs(30);
const MAX_LEASE: Duration = Duration::from_secs(12 * 60 * 60);
const MAX_WAIT: Duration = Duration::from_secs(5 * 60);
const MAX_MESSAGES: u32 = 1000;

/// The content type that curl sends with a body when it is given none.
const FORM_CONTENT_TYPE: &str = "application/x-www-form-urlencoded";

/// The confirmation of a send. A persistent message is durable when this is returned.
#[derive(Debug, Serialize, ToSchema)]
struct Sent {
    id: String,
    /// The number of queues and subscriptions that have taken the message.
    queues: usize,
    /// Whether the message was dropped because it repeats a duplicate id.
    duplicate: bool,
    /// Why no consumer will get the message, if the broker can tell.
    warning: Option<&'static str>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct ReceiveParams {
    /// How long to wait for the first message, such as `20s`. The default is not to wait, and the
    /// maximum is `5m`.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    wait: Option<Duration>,
    /// How long the messages may stay unsettled before they return to the queue. The default is
    /// `30s`, and the maximum is `12h`.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    lease: Option<Duration>,
    /// The largest number of messages to receive. The default is 1, and the maximum is 1,000.
    max: Option<u32>,
    /// A JMS selector. Only the messages that match it are received.
    selector: Option<String>,
}

/// The result of a receive.
#[derive(Debug, Default, Serialize, ToSchema)]
struct Received {
    /// The receipt that settles all of these messages at once, or null if there are no messages.
    receipt: Option<String>,
    messages: Vec<ReceivedMessage>,
}

#[derive(Debug, Serialize, ToSchema)]
struct ReceivedMessage {
    /// The receipt that settles this message alone.
    receipt: String,
    #[serde(flatten)]
    message: MessageView,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Receipt {
    /// The receipt of a whole receive, or of one of its messages.
    receipt: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct RejectParams {
    /// The reason for the rejection, which is stored with the dead letter.
    reason: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct ExtendParams {
    /// The new length of the lease, counted from now. The default is `30s`.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    lease: Option<Duration>,
}

pub(super) fn queue_routes() -> Routes {
    Routes::new().routes(routes!(send_to_queue)).routes(routes!(receive))
}

pub(super) fn topic_routes() -> Routes {
    Routes::new().routes(routes!(publish)).routes(routes!(receive_from_topic))
}

pub(super) fn receipt_routes() -> Routes {
    Routes::new()
        .routes(routes!(ack))
        .routes(routes!(nack))
        .routes(routes!(reject))
        .routes(routes!(release))
        .routes(routes!(extend))
}

/// Sends the request's body as a message to a queue.
///
/// Each query parameter is a header, as in a STOMP `SEND`: `priority=7&colour=red`.
#[utoipa::path(post, path = "/{name}/messages", params(NameParam),
    request_body(content(("*/*"))),
    responses((status = CREATED, description = "The message is accepted", body = Sent)))]
async fn send_to_queue(
    State(context): State<Context>,
    manager: Manager,
    PathParams(NameParam { name }): PathParams<NameParam>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Sent>), Error> {
    let to = names::from_bare_name(&manager, Kind::Queue, &name).await?;
    let headers = stomp_headers(query, &headers)?;
    send(&context, &manager, &to, headers, Content::Unread(body)).await.map(created)
}

/// Publishes the request's body as a message to a topic.
///
/// Each query parameter is a header, as in a STOMP `SEND`: `priority=7&colour=red`.
#[utoipa::path(post, path = "/{name}/messages", params(NameParam),
    request_body(content(("*/*"))),
    responses((status = CREATED, description = "The message is accepted", body = Sent)))]
async fn publish(
    State(context): State<Context>,
    manager: Manager,
    PathParams(NameParam { name }): PathParams<NameParam>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Sent>), Error> {
    let to = names::from_bare_name(&manager, Kind::Topic, &name).await?;
    let headers = stomp_headers(query, &headers)?;
    send(&context, &manager, &to, headers, Content::Unread(body)).await.map(created)
}

/// Receives messages from a queue.
///
/// The messages return to the queue unless they are settled before the lease ends.
#[utoipa::path(post, path = "/{name}/receive", params(NameParam, ReceiveParams),
    responses((status = OK, description = "The leased messages, of which there may be none",
        body = Received)))]
async fn receive(
    State(context): State<Context>,
    manager: Manager,
    PathParams(NameParam { name }): PathParams<NameParam>,
    QueryParams(receive): QueryParams<ReceiveParams>,
) -> Result<Response, Error> {
    receive
        .run(&context, &manager, names::from_bare_name(&manager, Kind::Queue, &name).await?)
        .await
}

/// Receives messages from a shared durable subscription, which is created on first use.
#[utoipa::path(post, path = "/{name}/subscriptions/{subscription}/receive",
    params(TopicAndName, ReceiveParams),
    responses((status = OK, description = "The leased messages, of which there may be none",
        body = Received)))]
async fn receive_from_topic(
    State(context): State<Context>,
    manager: Manager,
    PathParams(path): PathParams<TopicAndName>,
    QueryParams(receive): QueryParams<ReceiveParams>,
) -> Result<Response, Error> {
    let from = names::subscription(&manager, &path.name, &path.subscription).await?;
    receive.run(&context, &manager, from).await
}

/// Acknowledges the messages, which removes them from their queue.
#[utoipa::path(post, path = "/{receipt}/ack", params(Receipt),
    responses((status = NO_CONTENT, description = "The acknowledgement is durable")))]
async fn ack(
    State(context): State<Context>,
    manager: Manager,
    PathParams(receipt): PathParams<Receipt>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Accepted).await
}

/// Reports that processing failed.
///
/// The messages are redelivered, and are dead-lettered after too many failures.
#[utoipa::path(post, path = "/{receipt}/nack", params(Receipt),
    responses((status = NO_CONTENT, description = "The failure is recorded")))]
async fn nack(
    State(context): State<Context>,
    manager: Manager,
    PathParams(receipt): PathParams<Receipt>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Failed).await
}

/// Rejects the messages, which dead-letters them at once.
#[utoipa::path(post, path = "/{receipt}/reject", params(Receipt, RejectParams),
    responses((status = NO_CONTENT, description = "The rejection is recorded")))]
async fn reject(
    State(context): State<Context>,
    manager: Manager,
    PathParams(receipt): PathParams<Receipt>,
    QueryParams(RejectParams { reason }): QueryParams<RejectParams>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Rejected { reason: reason.map(Into::into) }).await
}

/// Returns the messages to their queue as if they had never been received.
#[utoipa::path(post, path = "/{receipt}/release", params(Receipt),
    responses((status = NO_CONTENT, description = "The messages are back in their queue")))]
async fn release(
    State(context): State<Context>,
    manager: Manager,
    PathParams(receipt): PathParams<Receipt>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Released).await
}

/// Renews the lease on all unsettled messages of a receive.
#[utoipa::path(post, path = "/{receipt}/extend", params(Receipt, ExtendParams),
    responses((status = NO_CONTENT, description = "The lease is renewed")))]
async fn extend(
    State(context): State<Context>,
    manager: Manager,
    PathParams(receipt): PathParams<Receipt>,
    QueryParams(ExtendParams { lease }): QueryParams<ExtendParams>,
) -> Result<StatusCode, Error> {
    context.leases.extend(&manager, receipt.parse()?.0, lease_duration(lease)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl ReceiveParams {
    async fn run(
        self,
        context: &Context,
        manager: &Manager,
        from: Address,
    ) -> Result<Response, Error> {
        let (max_messages, wait) = (self.max.unwrap_or(1), self.wait.unwrap_or_default());
        if !(1..=MAX_MESSAGES).contains(&max_messages) {
            return Err(Error::bad_request(format!("max must be from 1 to {MAX_MESSAGES}")));
        } else if wait > MAX_WAIT {
            return Err(Error::bad_request("wait must be 5m at most"));
        }
        let selector = parse_selector(manager, self.selector.as_deref())?;
        let request = ReceiveRequest {
            from,
            selector,
            max_messages,
            wait,
            duration: lease_duration(self.lease)?,
        };
        let Some((lease, deliveries)) = context.leases.receive(manager, request).await? else {
            return Ok(Json(Received::default()).into_response());
        };
        let receipt = lease.simple().to_string();
        let messages = deliveries.into_iter().map(|delivery| ReceivedMessage {
            receipt: format!("{receipt}.{}", delivery.tag),
            message: MessageView::new(&delivery.message, delivery.redeliveries, usize::MAX),
        });
        Ok(json_with_permit(
            manager,
            &Received { messages: messages.collect(), receipt: Some(receipt) },
        ))
    }
}

impl Receipt {
    fn parse(&self) -> Result<(Uuid, Option<Tag>), Error> {
        let text = self.receipt.as_str();
        let (lease, tag) =
            text.split_once('.').map_or((text, None), |(lease, tag)| (lease, Some(tag)));
        (Uuid::try_parse(lease).ok().zip(tag.map(str::parse).transpose().ok()))
            .ok_or_else(|| Error::bad_request("that is not a receipt that the broker gave"))
    }

    async fn settle(
        &self,
        context: &Context,
        manager: &Manager,
        outcome: Outcome,
    ) -> Result<StatusCode, Error> {
        let (lease, tag) = self.parse()?;
        context.leases.settle(manager, lease, tag, outcome).await?;
        Ok(StatusCode::NO_CONTENT)
    }
}

fn lease_duration(requested: Option<Duration>) -> Result<Duration, Error> {
    (Some(requested.unwrap_or(DEFAULT_LEASE))
        .filter(|duration| !duration.is_zero() && *duration <= MAX_LEASE))
    .ok_or_else(|| Error::bad_request("lease must be above zero, and 12h at most"))
}

fn created(outcome: SendOutcome) -> (StatusCode, Json<Sent>) {
    let (queues, duplicate) = (outcome.report.queues, outcome.report.duplicates > 0);
    let sent = Sent { id: outcome.id.to_string(), queues, duplicate, warning: outcome.warning() };
    (StatusCode::CREATED, Json(sent))
}

/// Returns the STOMP headers of a send. They come from the query, because HTTP does not preserve
/// the case of header names. A content type or encoding in the query overrides the request's.
fn stomp_headers(query: Option<String>, http: &HeaderMap) -> Result<Vec<(String, String)>, Error> {
    let mut headers = decode_pairs(query.unwrap_or_default().as_bytes())?;
    for name in [header::CONTENT_TYPE, header::CONTENT_ENCODING] {
        if let Some(value) = http.get(&name)
            && headers.iter().all(|(given, _)| given != name.as_str())
        {
            let not_text = |_| Error::bad_request(format!("the header {name} is not UTF-8"));
            let value = str::from_utf8(value.as_bytes()).map_err(not_text)?;
            headers.push((name.as_str().into(), value.into()));
        }
    }
    let first = |name: &str| headers.iter().find(|pair| pair.0 == name).map(|pair| pair.1.as_str());
    let declares_type = ["body-type", "transformation", "amq-msg-type"].map(first) != [None; 3];
    if first("content-type") == Some(FORM_CONTENT_TYPE) && !declares_type {
        headers.push(("body-type".into(), "text".into()));
    }
    Ok(headers)
}
