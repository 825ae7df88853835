//! Sending and receiving, so that curl is a client.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use ferrymq_jms::{Address, Kind, Outcome, Tag};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;
use uuid::Uuid;

use super::Routes;
use super::destinations::TopicAndName;
use crate::choice::parse_selector;
use crate::extract::{Name, Params, Segments};
use crate::inputs::decode_pairs;
use crate::leases::Wish;
use crate::{Context, Error, MessageView, charged_json, names, send};
use ferrymq_router::manage::Manager;

const LEASE: Duration = Duration::from_secs(30);
const LONGEST_LEASE: Duration = Duration::from_secs(12 * 60 * 60);
const LONGEST_WAIT: Duration = Duration::from_secs(5 * 60);
const MOST_MESSAGES: u32 = 1000;

/// What curl calls any body that it is given no type for.
const FORM: &str = "application/x-www-form-urlencoded";

/// The message is durable.
#[derive(Debug, Serialize, ToSchema)]
struct Sent {
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Receive {
    /// How long to wait for a first message, such as `20s`. No time unless given, and `5m` at most.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    wait: Option<Duration>,
    /// How long until an unsettled message comes back. `30s` unless given, and `12h` at most.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    lease: Option<Duration>,
    /// The most messages to take. 1 unless given, and 1,000 at most.
    max: Option<u32>,
    /// A JMS selector.
    selector: Option<String>,
}

/// What a receive got.
#[derive(Debug, Default, Serialize, ToSchema)]
struct Received {
    /// Settles all these messages at once. Missing if none came.
    receipt: Option<String>,
    messages: Vec<ReceivedMessage>,
}

#[derive(Debug, Serialize, ToSchema)]
struct ReceivedMessage {
    /// Settles this message.
    receipt: String,
    #[serde(flatten)]
    message: MessageView,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Receipt {
    /// That of a receive, or of one of its messages.
    receipt: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Rejection {
    /// Why, for whoever reads the dead letter.
    reason: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct Extension {
    /// From now. `30s` unless given.
    #[serde(default, with = "humantime_serde")]
    #[param(value_type = Option<String>)]
    lease: Option<Duration>,
}

pub(super) fn of_queues() -> Routes {
    Routes::new().routes(routes!(send_to_queue)).routes(routes!(receive))
}

pub(super) fn of_topics() -> Routes {
    Routes::new().routes(routes!(publish)).routes(routes!(receive_from_topic))
}

pub(super) fn of_receipts() -> Routes {
    Routes::new()
        .routes(routes!(ack))
        .routes(routes!(nack))
        .routes(routes!(reject))
        .routes(routes!(release))
        .routes(routes!(extend))
}

/// Send the request's body
///
/// Each query parameter is a header, as in a STOMP `SEND`: `priority=7&colour=red`.
#[utoipa::path(post, path = "/{name}/messages", params(Name),
    request_body(content(("*/*"))),
    responses((status = CREATED, description = "The message is accepted", body = Sent)))]
async fn send_to_queue(
    State(context): State<Context>,
    manager: Manager,
    Segments(Name { name }): Segments<Name>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Sent>), Error> {
    let to = names::bare(&manager, Kind::Queue, &name).await?;
    send(&context, &manager, &to, stomp_headers(query, &headers)?, body).await.map(created)
}

/// Publish the request's body
///
/// Each query parameter is a header, as in a STOMP `SEND`: `priority=7&colour=red`.
#[utoipa::path(post, path = "/{name}/messages", params(Name),
    request_body(content(("*/*"))),
    responses((status = CREATED, description = "The message is accepted", body = Sent)))]
async fn publish(
    State(context): State<Context>,
    manager: Manager,
    Segments(Name { name }): Segments<Name>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Result<(StatusCode, Json<Sent>), Error> {
    let to = names::bare(&manager, Kind::Topic, &name).await?;
    send(&context, &manager, &to, stomp_headers(query, &headers)?, body).await.map(created)
}

/// Take messages, which come back unless they are settled within the lease
#[utoipa::path(post, path = "/{name}/receive", params(Name, Receive),
    responses((status = OK, description = "The leased messages, of which there may be none",
        body = Received)))]
async fn receive(
    State(context): State<Context>,
    manager: Manager,
    Segments(Name { name }): Segments<Name>,
    Params(receive): Params<Receive>,
) -> Result<Response, Error> {
    receive.run(&context, &manager, names::bare(&manager, Kind::Queue, &name).await?).await
}

/// Take messages from a shared durable subscription, which is made on first use
#[utoipa::path(post, path = "/{name}/subscriptions/{subscription}/receive",
    params(TopicAndName, Receive),
    responses((status = OK, description = "The leased messages, of which there may be none",
        body = Received)))]
async fn receive_from_topic(
    State(context): State<Context>,
    manager: Manager,
    Segments(path): Segments<TopicAndName>,
    Params(receive): Params<Receive>,
) -> Result<Response, Error> {
    let from = names::subscription(&manager, &path.name, &path.subscription).await?;
    receive.run(&context, &manager, from).await
}

/// Acknowledge: it is done with
#[utoipa::path(post, path = "/{receipt}/ack", params(Receipt),
    responses((status = NO_CONTENT, description = "The acknowledgement is durable")))]
async fn ack(
    State(context): State<Context>,
    manager: Manager,
    Segments(receipt): Segments<Receipt>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Accepted).await
}

/// Report a failure: it is retried, and in the end dead-lettered
#[utoipa::path(post, path = "/{receipt}/nack", params(Receipt),
    responses((status = NO_CONTENT, description = "The failure is recorded")))]
async fn nack(
    State(context): State<Context>,
    manager: Manager,
    Segments(receipt): Segments<Receipt>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Failed).await
}

/// Dead-letter it now
#[utoipa::path(post, path = "/{receipt}/reject", params(Receipt, Rejection),
    responses((status = NO_CONTENT, description = "The rejection is recorded")))]
async fn reject(
    State(context): State<Context>,
    manager: Manager,
    Segments(receipt): Segments<Receipt>,
    Params(Rejection { reason }): Params<Rejection>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Rejected { reason: reason.map(Into::into) }).await
}

/// Give it back as if it had never been received
#[utoipa::path(post, path = "/{receipt}/release", params(Receipt),
    responses((status = NO_CONTENT, description = "The messages are back in their queue")))]
async fn release(
    State(context): State<Context>,
    manager: Manager,
    Segments(receipt): Segments<Receipt>,
) -> Result<StatusCode, Error> {
    receipt.settle(&context, &manager, Outcome::Released).await
}

/// Renew the lease on all unsettled messages of the receive
#[utoipa::path(post, path = "/{receipt}/extend", params(Receipt, Extension),
    responses((status = NO_CONTENT, description = "The lease is renewed")))]
async fn extend(
    State(context): State<Context>,
    manager: Manager,
    Segments(receipt): Segments<Receipt>,
    Params(Extension { lease }): Params<Extension>,
) -> Result<StatusCode, Error> {
    context.leases.extend(&manager, receipt.parse()?.0, term(lease)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

impl Receive {
    async fn run(
        self,
        context: &Context,
        manager: &Manager,
        from: Address,
    ) -> Result<Response, Error> {
        let (most, wait) = (self.max.unwrap_or(1), self.wait.unwrap_or_default());
        if !(1..=MOST_MESSAGES).contains(&most) {
            return Err(Error::bad_request(format!("max must be from 1 to {MOST_MESSAGES}")));
        } else if wait > LONGEST_WAIT {
            return Err(Error::bad_request("wait must be 5m at most"));
        }
        let selector = parse_selector(manager, self.selector.as_deref())?;
        let wish = Wish { from, selector, most, wait, term: term(self.lease)? };
        let Some((lease, deliveries)) = context.leases.receive(manager, wish).await? else {
            return Ok(Json(Received::default()).into_response());
        };
        let receipt = lease.simple().to_string();
        let messages = deliveries.into_iter().map(|delivery| ReceivedMessage {
            receipt: format!("{receipt}.{}", delivery.tag),
            message: MessageView::new(&delivery.message, delivery.redeliveries, usize::MAX),
        });
        Ok(charged_json(
            manager,
            &Received { messages: messages.collect(), receipt: Some(receipt) },
        ))
    }
}

impl Receipt {
    fn parse(&self) -> Result<(Uuid, Option<Tag>), Error> {
        let text = self.receipt.as_str();
        let (lease, tag) = text.split_once('.').map_or((text, None), |(it, tag)| (it, Some(tag)));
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

fn term(asked: Option<Duration>) -> Result<Duration, Error> {
    (Some(asked.unwrap_or(LEASE)).filter(|term| !term.is_zero() && *term <= LONGEST_LEASE))
        .ok_or_else(|| Error::bad_request("lease must be above zero, and 12h at most"))
}

fn created(id: ferrymq_jms::MessageId) -> (StatusCode, Json<Sent>) {
    (StatusCode::CREATED, Json(Sent { id: id.to_string() }))
}

/// The query carries the message's headers, since HTTP's own do not keep the case of their names.
/// A content type or encoding in the query overrides the request's.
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
    let first = |name: &str| headers.iter().find(|it| it.0 == name).map(|it| it.1.as_str());
    let declares_type = ["body-type", "transformation", "amq-msg-type"].map(first) != [None; 3];
    if first("content-type") == Some(FORM) && !declares_type {
        headers.push(("body-type".into(), "text".into()));
    }
    Ok(headers)
}
