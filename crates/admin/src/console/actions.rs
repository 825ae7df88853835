//! The handlers for the console's buttons.
//!
//! An action that cannot be undone first responds with a confirmation dialog, whose form posts the
//! same request again with the field `confirmed`.

use axum::Extension;
use ferrymq_jms::{Kind, Target};
use ferrymq_router::manage::{Action, ActionReport, Manager, QueueRef};
use maud::html;
use serde::Deserialize;

use super::addresses;
use super::blocked_reasons::connection_name;
use super::extract::{ConnectionParam, FormBody, LoggedIn, QueueParam};
use super::format::{clip, count, keyword, plural, sentence};
use super::forms::{Dialog, FormFields, success_page, text_field};
use super::layout::{NavSection, PageResult};
use super::queue_summary::QueueSummary;
use super::urls::{Link, Verb};
use super::widgets::code;
use crate::error::Error;
use crate::extract::{NameParam, QueryParams};
use crate::names;
use crate::selection::{SelectionRequest, parse_id};
use crate::views::messages::StateView;

/// The query parameters of a URL from [`Verb::link`].
#[derive(Deserialize)]
pub(super) struct ActionParams {
    verb: Verb,
    selector: Option<String>,
    state: Option<StateView>,
    from: Option<String>,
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
        let selecting_inputs = [
            ("selector", self.selector.is_some()),
            ("state", self.state.is_some()),
            ("from", self.from.is_some()),
            ("id", fields.get("id").is_some()),
            ("scope", fields.get("scope").is_some()),
        ];
        let (name, verbs) = match selecting_inputs.into_iter().find(|(_, is_given)| *is_given) {
            Some((name, _)) if !selects_messages => (name, "delete, move, copy and replay"),
            _ if !has_target && fields.get("to").is_some() => ("to", "move and copy"),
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
            Ok(success_page(&report("Deleted", &manager.purge(queue_ref).await?), &back))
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
        _ => act_on_messages(&manager, &summary, params, &fields).await,
    }
}

async fn act_on_messages(
    manager: &Manager,
    summary: &QueueSummary,
    params: ActionParams,
    fields: &FormFields,
) -> PageResult {
    let ActionParams { verb, selector, state, from } = params;
    // An empty filter box is sent as a blank selector.
    let selector = selector.filter(|text| !text.trim().is_empty());
    let mut selection = SelectionRequest { selector, state, ..SelectionRequest::default() };
    match fields.get("scope").unwrap_or("ticked") {
        // The scope "all" ignores ticked messages, and also `from`, which is only a hint for
        // finding them.
        "all" => selection.all = true,
        "ticked" if fields.get("id").is_none() => {
            return Err(Error::bad_request("tick some messages first"));
        }
        "ticked" => {
            (selection.ids, selection.from) =
                (Some(fields.all("id").map(Into::into).collect()), from);
        }
        other => {
            return Err(Error::bad_request(format!("the scope {other:?} is not ticked or all")));
        }
    }
    let back = match fields.get("back") {
        Some("dead-letters") => NavSection::DEAD_LETTERS.link(),
        _ => Link::queue(&summary.queue_ref),
    };
    if !fields.is_confirmed() && (verb != Verb::Replay || selection.all) {
        return Ok(confirm_message_action(verb, &selection, summary).render(fields, &back));
    }
    let to = fields.get("to").unwrap_or_default().trim().into();
    let (action, done) = match verb {
        Verb::Move => (Action::Move(to), "Moved"),
        Verb::Copy => (Action::Copy(to), "Copied"),
        Verb::Replay => (Action::Replay, "Replayed"),
        _ => (Action::Delete, "Deleted"),
    };
    let handled = selection.apply(manager, &summary.queue_ref, action).await?;
    match report(done, &handled) {
        report if handled.done == 0 && handled.skipped > 0 => {
            Err(Error::new(axum::http::StatusCode::CONFLICT, report))
        }
        report => Ok(success_page(&report, &back)),
    }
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

/// Returns the sentence that reports how many messages were handled and skipped.
fn report(done: &str, handled: &ActionReport) -> String {
    let report = format!("{done} {}.", plural(handled.done, "message"));
    match &handled.reason {
        Some(why) => format!("{report} Skipped {}. {}", count(handled.skipped), sentence(why)),
        None => report,
    }
}

/// Returns the dialog that confirms an action on selected messages.
fn confirm_message_action(
    verb: Verb,
    selection: &SelectionRequest,
    summary: &QueueSummary,
) -> Dialog<'static> {
    let (confirm_label, effect) = match verb {
        Verb::Move => ("Move", "They join the end of the other queue, with no failures."),
        Verb::Copy => ("Copy", "The copies get new ids, and join the end of the other queue."),
        Verb::Replay => ("Replay", "Each goes back to the queue or subscription it came from."),
        _ => ("Delete", "This cannot be undone."),
    };
    let state = selection.state.map(|state| keyword(state) + " ").unwrap_or_default();
    let what = match (&selection.ids, &selection.selector) {
        (Some(ids), _) => plural(ids.len(), "message"),
        (None, None) if state.is_empty() => {
            format!("all {}", plural(summary.figures.messages, "message"))
        }
        (None, _) => format!("all matching {state}messages"),
    };
    let detail = html! {
        @if let Some(selector) = &selection.selector { p { "Selector: " (code(selector)) } }
        p { (effect) }
        @if matches!(verb, Verb::Move | Verb::Copy) {
            (text_field("To", "to", "a queue, or topic::subscription"))
        }
    };
    let title = format!("{confirm_label} {what} from {}?", clip(&summary.name, 100));
    Dialog { title, detail, confirm_label, is_destructive: verb == Verb::Delete }
}
