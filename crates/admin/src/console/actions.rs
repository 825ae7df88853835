//! The handlers for the console's buttons.
//!
//! An action that cannot be undone first responds with a confirmation dialog, whose form posts the
//! same request again with the field `confirmed`.

mod messages;

use axum::Extension;
use axum::response::Redirect;
use ferrymq_jms::{Kind, Target};
use ferrymq_router::manage::{Action, QueueRef, Selection};
use maud::html;
use serde::Deserialize;

pub(super) use self::messages::job;
use self::messages::{MessageAction, report_action};
use super::addresses;
use super::blocked_reasons::connection_name;
use super::extract::{ConnectionParam, FormBody, LoggedIn, QueueParam};
use super::format::{clip, keyword, plural};
use super::forms::{Dialog, FormFields, success_page, text_field};
use super::layout::{NavSection, PageResult};
use super::queue_summary::QueueSummary;
use super::urls::{Link, Verb};
use crate::error::Error;
use crate::extract::{NameParam, QueryParams};
use crate::names;
use crate::selection::parse_id;
use crate::views::messages::StateView;

/// The query parameters of a URL from [`Verb::link`].
#[derive(Deserialize)]
pub(super) struct ActionParams {
    verb: Verb,
    state: Option<StateView>,
    group: Option<String>,
    from: Option<String>,
}

/// The conditions that a search of messages keeps from the page that it was typed into.
#[derive(Deserialize)]
pub(super) struct SearchParams {
    state: Option<StateView>,
    group: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct CreateParams {
    /// The topic on which to create a subscription. Without it, a queue is created.
    topic: Option<String>,
}

impl ActionParams {
    /// Refuses the inputs that only other verbs act on. The check of the route cannot do so,
    /// because all verbs share one route.
    fn check_unused(&self, fields: &FormFields) -> Result<(), Error> {
        let has_target = matches!(self.verb, Verb::Move | Verb::Copy);
        let selects_messages = has_target || matches!(self.verb, Verb::Delete | Verb::Replay);
        let parameters = [
            ("state", self.state.is_some()),
            ("group", self.group.is_some()),
            ("from", self.from.is_some()),
        ];
        let given =
            |names: &[&'static str]| names.iter().copied().find(|name| fields.get(name).is_some());
        let selecting =
            (parameters.into_iter().find_map(|(name, is_given)| is_given.then_some(name)))
                .or(given(&["selector", "text", "id", "scope", "job", "stop"]));
        let (name, verbs) = match (selecting, given(&["to", "create"])) {
            (Some(name), _) if !selects_messages => (name, "delete, move, copy and replay"),
            (_, Some(name)) if !has_target => (name, "move and copy"),
            _ => return Ok(()),
        };
        let verb = keyword(self.verb);
        let reason = format!("the verb {verb} does not take `{name}`: it belongs to {verbs}");
        Err(Error::bad_request(reason))
    }
}

/// Applies a [`Verb`] to a queue or subscription, or to messages in it.
pub(super) async fn act(
    Extension(manager): LoggedIn,
    QueueParam(queue_ref): QueueParam,
    QueryParams(params): QueryParams<ActionParams>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    params.check_unused(&fields)?;
    let summary = QueueSummary::find(&manager, queue_ref).await?;
    let (QueueSummary { queue_ref, name, figures, .. }, back) =
        (&summary, Link::queue(&summary.queue_ref));
    match params.verb {
        Verb::Pause | Verb::Resume => {
            manager.set_paused(queue_ref, params.verb == Verb::Pause).await?;
            Ok(success_page(&format!("{:?}d {name}.", params.verb), &back))
        }
        Verb::Purge if fields.is_confirmed() => {
            let id = manager.start_action(queue_ref, &Action::Delete, Selection::default(), None);
            report_action(&manager, id.await?, &fields).await
        }
        Verb::Destroy if fields.is_confirmed() => {
            manager.delete(queue_ref).await?;
            Ok(success_page(&format!("Deleted {name}."), &summary.section().link()))
        }
        Verb::Purge => {
            let waiting = plural(figures.ready + figures.delayed, "waiting message");
            let detail = format!(
                "This deletes {waiting} for good, whatever filter the page shows. \
                 Consumers keep those they hold."
            );
            Ok(Dialog::destructive("Purge", name, &detail).render(&fields, &back))
        }
        Verb::Destroy => {
            let (messages, consumers) =
                (plural(figures.messages, "message"), plural(figures.consumers, "consumer"));
            let detail =
                format!("This deletes it for good with {messages}, and cancels {consumers}.");
            Ok(Dialog::destructive("Delete", name, &detail).render(&fields, &back))
        }
        _ => MessageAction::new(&manager, &summary, params, &fields)?.respond().await,
    }
}

/// Leads to the page of the messages that match the search fields. Those are posted, because they
/// share a form with the buttons that act on messages.
pub(super) async fn search(
    QueueParam(queue_ref): QueueParam,
    QueryParams(SearchParams { state, group }): QueryParams<SearchParams>,
    FormBody(fields): FormBody<FormFields>,
) -> Redirect {
    let link = (Link::queue(&queue_ref).with_some("state", state.map(keyword)))
        .with_some("group", group)
        .with_some("selector", fields.get("selector").map(str::trim))
        .with_some("text", fields.get("text"));
    Redirect::to(&link.to_string())
}

/// Creates a queue or a shared durable subscription, after asking for its name.
pub(super) async fn create(
    Extension(manager): LoggedIn,
    QueryParams(CreateParams { topic }): QueryParams<CreateParams>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    let Some(name) = fields.get("name").map(str::trim) else {
        let (title, explanation) = match topic {
            Some(_) => ("New subscription", "It is shared and durable, and collects from now on."),
            None => {
                ("New queue", "It stays while idle, unlike one that a client's first use makes.")
            }
        };
        let detail = html! { p { (explanation) } (text_field("Name", "name", "")) };
        let dialog =
            Dialog { title: title.into(), detail, confirm_label: "Create", is_destructive: false };
        return Ok(dialog.render(&fields, &NavSection::QUEUES.link()));
    };
    let queue_ref = match topic {
        Some(topic) => {
            names::subscription(&manager, &topic, name).await?;
            QueueRef::Subscription(manager.create_subscription(&topic, name, &|_| ()).await?)
        }
        None => match addresses::parse_address(&manager, Kind::Queue, name)
            .await?
            .refuse_options()?
            .targets()
        {
            [Target { destination, .. }] if !destination.kind().is_topic() => {
                manager.create_queue(destination.name(), &|_| ()).await?;
                QueueRef::Queue(destination.name().into())
            }
            _ => return Err(Error::bad_request(format!("{name:?} is not one queue"))),
        },
    };
    Ok(success_page(&format!("Created {}.", clip(name, 100)), &Link::queue(&queue_ref)))
}

/// Closes a connection.
pub(super) async fn close(
    Extension(manager): LoggedIn,
    QueryParams(ConnectionParam { id }): QueryParams<ConnectionParam>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    let name = format!("the connection of {}", connection_name(&manager.connection(id)?));
    if !fields.is_confirmed() {
        let detail = "The messages that it holds come back, with no failure counted. Its temporary \
            queues are deleted. The client may connect again.";
        return Ok(
            Dialog::destructive("Close", &name, detail).render(&fields, &Link::connection(id))
        );
    }
    manager.close_connection(id)?;
    Ok(success_page(&format!("Closed {name}."), &NavSection::CONNECTIONS.link()))
}

/// Cancels a schedule. The button says Delete, because Cancel closes the dialog.
pub(super) async fn cancel_schedule(
    Extension(manager): LoggedIn,
    QueryParams(NameParam { name }): QueryParams<NameParam>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    let (id, back) = (parse_id(&name)?, NavSection::SCHEDULES.link());
    let what = format!("the schedule for {}", clip(&manager.schedule(id)?.destination, 80));
    if !fields.is_confirmed() {
        let detail = "It sends no more messages. Those that it has sent remain.";
        return Ok(Dialog::destructive("Delete", &what, detail).render(&fields, &back));
    }
    manager.cancel_schedule(id).await?;
    Ok(success_page(&format!("Deleted {what}."), &back))
}

/// Forgets a node of the network.
pub(super) async fn forget(
    Extension(manager): LoggedIn,
    QueryParams(NameParam { name }): QueryParams<NameParam>,
    FormBody(fields): FormBody<FormFields>,
) -> PageResult {
    let (node, back) = (format!("the node {name}"), NavSection::LINKS.link());
    if !fields.is_confirmed() {
        let detail = "The messages that wait for it are dead-lettered, and its subscriptions get \
            no more.";
        return Ok(Dialog::destructive("Forget", &node, detail).render(&fields, &back));
    }
    let dead_lettered = plural(manager.forget_node(&name).await?, "message");
    Ok(success_page(&format!("Forgot {node}, and dead-lettered {dead_lettered}."), &back))
}
