//! What the buttons do. Whatever cannot be undone is first answered with a question, whose form
//! posts the same again with `confirmed`.

use axum::Extension;
use ferrymq_jms::{Kind, Target};
use maud::{Markup, html};
use serde::Deserialize;

use super::addresses;
use super::layout::{Screen, Section};
use super::pages::queue::Source;
use super::reasons::connection_name;
use super::urls::{Link, Subject};
use super::widgets::code;
use super::words::{clip, count, counted, keyword, sentence};
use super::{Answer, Posted, Viewer};
use crate::choice::Choice;
use crate::extract::{Name, Params};
use crate::{Error, names};
use ferrymq_router::manage::{Action, Handled, Manager, QueueRef, Stage};

/// What can be done to a queue, or to messages in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verb {
    Pause,
    Resume,
    Purge,
    /// Deletes the queue itself.
    Destroy,
    Delete,
    Move,
    Copy,
    Replay,
}

/// The query of [`Verb::link`].
#[derive(Deserialize)]
pub(super) struct Order {
    verb: Verb,
    selector: Option<String>,
    state: Option<Stage>,
    from: Option<String>,
}

/// A form's fields, of which `id` may repeat.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Fields(Vec<(String, String)>);

#[derive(Deserialize)]
pub(super) struct Place {
    /// With one, it is a subscription that is made.
    topic: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Id {
    pub(super) id: u64,
}

struct Question<'a> {
    title: String,
    detail: Markup,
    /// The label of the button that says yes.
    yes: &'a str,
    is_destructive: bool,
}

impl Verb {
    pub(super) fn link(self, which: &QueueRef) -> Link {
        Link::about("act", which).with("verb", keyword(self))
    }
}

impl Order {
    /// All verbs share one route, so this refuses the inputs that only other verbs act on.
    fn check_unused(&self, fields: &Fields) -> Result<(), Error> {
        let has_target = matches!(self.verb, Verb::Move | Verb::Copy);
        let chooses = has_target || matches!(self.verb, Verb::Delete | Verb::Replay);
        let choosers = [
            ("selector", self.selector.is_some()),
            ("state", self.state.is_some()),
            ("from", self.from.is_some()),
            ("id", fields.get("id").is_some()),
            ("scope", fields.get("scope").is_some()),
        ];
        let (name, verbs) = match choosers.into_iter().find(|(_, is_given)| *is_given) {
            Some((name, _)) if !chooses => (name, "delete, move, copy and replay"),
            _ if !has_target && fields.get("to").is_some() => ("to", "move and copy"),
            _ => return Ok(()),
        };
        let verb = keyword(self.verb);
        let reason = format!("the verb {verb} does not take `{name}`: it belongs to {verbs}");
        Err(Error::bad_request(reason))
    }
}

pub(super) async fn act(
    Extension(manager): Viewer,
    Subject(which): Subject,
    Params(order): Params<Order>,
    Posted(fields): Posted<Fields>,
) -> Answer {
    order.check_unused(&fields)?;
    let source = Source::find(&manager, which).await?;
    let (Source { which, name, figures, .. }, back) = (&source, Link::queue(&source.which));
    match order.verb {
        Verb::Pause | Verb::Resume => {
            manager.set_paused(which, order.verb == Verb::Pause).await?;
            Ok(outcome(&format!("{:?}d {name}.", order.verb), &back))
        }
        Verb::Purge if fields.is_confirmed() => {
            Ok(outcome(&report("Deleted", &manager.purge(which).await?), &back))
        }
        Verb::Destroy if fields.is_confirmed() => {
            manager.delete(which).await?;
            Ok(outcome(&format!("Deleted {name}."), &source.section().link()))
        }
        Verb::Purge => {
            let waiting = counted(figures.ready + figures.delayed, "waiting message");
            let detail = format!(
                "This deletes {waiting} for good, whatever filter the page shows. Consumers keep those they hold."
            );
            Ok(Question::grave("Purge", name, &detail).ask(&fields, &back))
        }
        Verb::Destroy => {
            let (messages, consumers) =
                (counted(figures.messages, "message"), counted(figures.consumers, "consumer"));
            let detail =
                format!("This deletes it for good with {messages}, and cancels {consumers}.");
            Ok(Question::grave("Delete", name, &detail).ask(&fields, &back))
        }
        _ => act_on_messages(&manager, &source, order, &fields).await,
    }
}

async fn act_on_messages(
    manager: &Manager,
    source: &Source,
    order: Order,
    fields: &Fields,
) -> Answer {
    let Order { verb, selector, state, from } = order;
    // An empty filter box is sent as a blank selector.
    let selector = selector.filter(|text| !text.trim().is_empty());
    let mut choice = Choice { selector, state, ..Choice::default() };
    match fields.get("scope").unwrap_or("ticked") {
        // Ticks do not narrow "all", and `from` is only a hint for finding the ticked messages.
        "all" => choice.all = true,
        "ticked" if fields.get("id").is_none() => {
            return Err(Error::bad_request("tick some messages first"));
        }
        "ticked" => {
            (choice.ids, choice.from) = (Some(fields.all("id").map(Into::into).collect()), from);
        }
        other => {
            return Err(Error::bad_request(format!("the scope {other:?} is not ticked or all")));
        }
    }
    let back = match fields.get("back") {
        Some("dead-letters") => Section::DEAD_LETTERS.link(),
        _ => Link::queue(&source.which),
    };
    if !fields.is_confirmed() && (verb != Verb::Replay || choice.all) {
        return Ok(Question::about(verb, &choice, source).ask(fields, &back));
    }
    let to = fields.get("to").unwrap_or_default().trim().into();
    let (action, done) = match verb {
        Verb::Move => (Action::Move(to), "Moved"),
        Verb::Copy => (Action::Copy(to), "Copied"),
        Verb::Replay => (Action::Replay, "Replayed"),
        _ => (Action::Delete, "Deleted"),
    };
    let handled = choice.apply(manager, &source.which, action).await?;
    match report(done, &handled) {
        report if handled.done == 0 && handled.skipped > 0 => {
            Err(Error::new(axum::http::StatusCode::CONFLICT, report))
        }
        report => Ok(outcome(&report, &back)),
    }
}

pub(super) async fn create(
    Extension(manager): Viewer,
    Params(Place { topic }): Params<Place>,
    Posted(fields): Posted<Fields>,
) -> Answer {
    let Some(name) = fields.get("name").map(str::trim) else {
        let (title, promise) = match topic {
            Some(_) => ("New subscription", "It is shared and durable, and collects from now on."),
            None => {
                ("New queue", "It stays while idle, unlike one that a client's first use makes.")
            }
        };
        let detail = html! { p { (promise) } (text_field("Name", "name", "")) };
        let question =
            Question { title: title.into(), detail, yes: "Create", is_destructive: false };
        return Ok(question.ask(&fields, &Section::QUEUES.link()));
    };
    let which = match topic {
        Some(topic) => {
            names::subscription(&manager, &topic, name).await?;
            QueueRef::Subscription(manager.create_subscription(&topic, name).await?)
        }
        None => match addresses::typed(&manager, Kind::Queue, name).await?.targets() {
            [Target { destination, .. }] if !destination.kind().is_topic() => {
                manager.create_queue(destination.name()).await?;
                QueueRef::Queue(destination.name().into())
            }
            _ => return Err(Error::bad_request(format!("{name:?} is not one queue"))),
        },
    };
    Ok(outcome(&format!("Created {}.", clip(name, 100)), &Link::queue(&which)))
}

pub(super) async fn close(
    Extension(manager): Viewer,
    Params(Id { id }): Params<Id>,
    Posted(fields): Posted<Fields>,
) -> Answer {
    let name = format!("the connection of {}", connection_name(&manager.connection(id)?));
    if !fields.is_confirmed() {
        let detail = "The messages that it holds come back, with no failure counted. Its temporary \
            queues are deleted. The client may connect again.";
        return Ok(Question::grave("Close", &name, detail).ask(&fields, &Link::connection(id)));
    }
    manager.close_connection(id)?;
    Ok(outcome(&format!("Closed {name}."), &Section::CONNECTIONS.link()))
}

pub(super) async fn forget(
    Extension(manager): Viewer,
    Params(Name { name }): Params<Name>,
    Posted(fields): Posted<Fields>,
) -> Answer {
    let (node, back) = (format!("the node {name}"), Section::LINKS.link());
    if !fields.is_confirmed() {
        let detail = "The messages that wait for it are dead-lettered, and its subscriptions get \
            no more.";
        return Ok(Question::grave("Forget", &node, detail).ask(&fields, &back));
    }
    let letters = counted(manager.forget_node(&name).await?, "message");
    Ok(outcome(&format!("Forgot {node}, and dead-lettered {letters}."), &back))
}

/// Says what was done. The script shows the words for a moment, and goes on to `next`.
pub(super) fn outcome(words: &str, next: &Link) -> Screen {
    let content = html! {
        section.card.notice data-outcome {
            h1 { (words) }
            a.button.primary href=(next) { "Continue" }
        }
    };
    Screen::aside("Done", content)
}

fn report(done: &str, handled: &Handled) -> String {
    let report = format!("{done} {}.", counted(handled.done, "message"));
    match &handled.reason {
        Some(why) => format!("{report} Skipped {}. {}", count(handled.skipped), sentence(why)),
        None => report,
    }
}

fn text_field(label: &str, name: &str, example: &str) -> Markup {
    html! {
        label.field {
            (label)
            input name=(name) placeholder=(example) required autofocus autocomplete="off"
                spellcheck="false";
        }
    }
}

impl Fields {
    fn all(&self, name: &str) -> impl Iterator<Item = &str> {
        self.0.iter().filter(move |(other, _)| other == name).map(|(_, value)| value.as_str())
    }

    fn get(&self, name: &str) -> Option<&str> {
        self.all(name).next()
    }

    fn is_confirmed(&self) -> bool {
        self.get("confirmed") == Some("yes")
    }
}

impl<'a> Question<'a> {
    fn grave(yes: &'a str, what: &str, detail: &str) -> Self {
        let title = format!("{yes} {}?", clip(what, 100));
        Self { title, detail: html! { p { (detail) } }, yes, is_destructive: true }
    }

    fn about(verb: Verb, choice: &Choice, source: &Source) -> Self {
        let (yes, effect) = match verb {
            Verb::Move => ("Move", "They join the end of the other queue, with no failures."),
            Verb::Copy => ("Copy", "The copies get new ids, and join the end of the other queue."),
            Verb::Replay => ("Replay", "Each goes back to the queue or subscription it came from."),
            _ => ("Delete", "This cannot be undone."),
        };
        let state = choice.state.map(|it| keyword(it) + " ").unwrap_or_default();
        let what = match (&choice.ids, &choice.selector) {
            (Some(ids), _) => counted(ids.len(), "message"),
            (None, None) if state.is_empty() => {
                format!("all {}", counted(source.figures.messages, "message"))
            }
            (None, _) => format!("all matching {state}messages"),
        };
        let detail = html! {
            @if let Some(selector) = &choice.selector { p { "Selector: " (code(selector)) } }
            p { (effect) }
            @if matches!(verb, Verb::Move | Verb::Copy) {
                (text_field("To", "to", "a queue, or topic::subscription"))
            }
        };
        let title = format!("{yes} {what} from {}?", clip(&source.name, 100));
        Self { title, detail, yes, is_destructive: verb == Verb::Delete }
    }

    /// Its form has no `action`, so it posts to the URL that it answers.
    fn ask(self, fields: &Fields, back: &Link) -> Screen {
        let content = html! {
            form.card.notice method="post" data-question {
                h1 #question { (self.title) }
                (self.detail)
                @for (name, value) in fields.0.iter().filter(|(name, _)| name != "confirmed") {
                    input type="hidden" name=(name) value=(value);
                }
                input type="hidden" name="confirmed" value="yes";
                div.actions {
                    a.button href=(back) data-cancel { "Cancel" }
                    button.primary.danger[self.is_destructive] { (self.yes) }
                }
            }
        };
        Screen::aside(&self.title, content)
    }
}
