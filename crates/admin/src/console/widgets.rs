//! The small HTML components that pages share.

use ferrymq_router::manage::{Figures, SubscriptionSnapshot};
use maud::{Markup, Render, html};

use super::format::{clip, count, date_time, duration, relative, size, time_of_day};
use super::layout::NavSection;
use super::urls::{Link, encode};

/// The meaning of a badge's or callout's colour. The text always conveys the same meaning, so that
/// nothing depends on colour alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Tone {
    Quiet,
    Good,
    Notable,
    Warning,
    Bad,
}

impl Tone {
    pub(super) fn class(self) -> &'static str {
        match self {
            Self::Quiet => "quiet",
            Self::Good => "good",
            Self::Notable => "notable",
            Self::Warning => "warning",
            Self::Bad => "bad",
        }
    }

    pub(super) fn badge(self, text: &str) -> Markup {
        html! { span class={ "badge " (self.class()) } { (text) } }
    }
}

/// Renders the top of a page: optional breadcrumbs, the title and the action buttons.
pub(super) fn heading(above: Option<Markup>, title: impl Render, actions: Markup) -> Markup {
    html! {
        div.heading {
            div {
                @if let Some(above) = above { p.crumbs { (above) } }
                h1 { (title) }
            }
            div #actions .actions data-live { (actions) }
        }
    }
}

pub(super) fn crumb(section: NavSection) -> Markup {
    html! { a href=(section.link()) { (section.name) } }
}

/// Renders a button that posts the hidden `fields` to `action`.
pub(super) fn button(action: &Link, class: &str, label: &str, fields: &[(&str, &str)]) -> Markup {
    html! {
        form method="post" action=(action) {
            @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
            button class=(class) { (label) }
        }
    }
}

pub(super) fn tile(name: &str, value: impl Render, detail: impl Render) -> Markup {
    html! { div.tile { dt { (name) } dd { (value) } dd.detail { (detail) } } }
}

/// Renders the figures of a queue, subscription or topic as a row of tiles. `intake` is the tile for
/// the messages that come in.
pub(super) fn tiles(figures: &Figures, intake: Markup) -> Markup {
    let Figures { counts, .. } = figures;
    let total = |number: u64, what: &str| format!("{} {what}", count(number));
    let since = figures.oldest_arrived.map(time_of_day).unwrap_or_default();
    let holding = format!("holding {}", count(figures.unacknowledged));
    let letters = (counts.dead_lettered > 0).then(|| NavSection::DEAD_LETTERS.link());
    let mut lost = total(counts.expired, "expired");
    if counts.overflow_dropped > 0 {
        lost = format!("{lost}, {}", total(counts.overflow_dropped, "dropped"));
    }
    html! {
        dl #figures .card.tiles data-live {
            (tile("Messages", count(figures.messages), size(figures.bytes)))
            (tile("Oldest", oldest(figures), since))
            (tile("Consumers", count(figures.consumers), holding))
            (intake)
            (tile("Acknowledged", count(counts.acknowledged),
                total(counts.redelivered, "redelivered")))
            (tile("Dead-lettered", html! { a href=[letters] { (count(counts.dead_lettered)) } },
                lost))
        }
    }
}

pub(super) fn oldest(figures: &Figures) -> String {
    figures.oldest_age_ms.map_or("–".into(), duration)
}

/// Renders a numeric table cell, which is dimmed if the value is zero or missing. A `minor` cell is
/// hidden on a phone.
pub(super) fn cell(figure: &str, minor: bool) -> Markup {
    html! { td.number.minor[minor].zero[matches!(figure, "0" | "–")] { (figure) } }
}

/// Renders one entry of a definition list, or nothing if there is no value.
pub(super) fn fact(name: &str, value: Option<impl Render>) -> Markup {
    html! { @if let Some(value) = value { div { dt { (name) } dd { (value) } } } }
}

/// Renders how much of a limit is in use, as text and as a bar.
pub(super) fn meter(name: &str, used: usize, limit: usize, format: fn(usize) -> String) -> Markup {
    html! {
        (format(used)) " of " (format(limit))
        progress value=(used) max=(limit) aria-label={ (name) " in use" } {}
    }
}

pub(super) fn time(millis: i64) -> Markup {
    html! { (date_time(millis)) " " span.muted { (relative(millis)) } }
}

pub(super) fn code(text: &str) -> Markup {
    html! { code { (clip(text, 2000)) } }
}

/// Returns the display name of a subscription, such as `prices::audit`, or `prices #7` if it has no
/// name.
pub(super) fn subscription_name(subscription: &SubscriptionSnapshot) -> String {
    let topics = subscription.topics.join(",");
    match &subscription.name {
        Some(name) => clip(&format!("{topics}::{name}"), 2000),
        None => format!("{} #{}", clip(&topics, 2000), subscription.id),
    }
}

/// Renders the placeholder for a list or card that has no content.
pub(super) fn empty(title: &str, advice: Markup) -> Markup {
    html! { div.empty { h3 { (title) } (advice) } }
}

/// Renders instructions for reaching a queue or topic with each kind of client. The script fills in
/// the broker's host name.
pub(super) fn how_to_connect(family: &str, name: &str) -> Markup {
    let address = format!("/{family}/{}", clip(name, 2000));
    html! {
        dl.facts.recipes {
            (fact("STOMP", Some(html! {
                code { (host()) ":61613" } ", destination " code { (address) }
            })))
            (fact("AMQP, JMS", Some(html! {
                code { "amqp://" (host()) ":5672" } ", address " code { (address) }
            })))
            (fact("ActiveMQ", Some(html! {
                code { "tcp://" (host()) ":61616" } ", " (family) " " code { (clip(name, 2000)) }
            })))
            (fact("HTTP", Some(html! {
                code {
                    "curl -d hello " span data-base { "http://localhost:8161/" }
                    "api/" (family) "s/" (encode(name).to_string()) "/messages"
                }
            })))
        }
        p.muted { "Those are the default ports. Any messaging port takes either protocol." }
    }
}

fn host() -> Markup {
    html! { span data-host { "localhost" } }
}
