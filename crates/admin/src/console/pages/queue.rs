//! One queue or subscription: its figures, why its messages wait, its consumers and its messages.

use axum::Extension;
use ferrymq_jms::{Kind, Refusal};
use maud::{Markup, html};

use super::browser::{Browser, Filter};
use super::clients::{consumer_columns, consumer_row};
use crate::console::actions::Verb;
use crate::console::chart::charts;
use crate::console::layout::{Screen, Section};
use crate::console::reasons::{Reason, is_overdue, status};
use crate::console::urls::{Link, Subject};
use crate::console::widgets::{button, code, crumb, heading, subscription_name, tiles};
use crate::console::words::{clip, count, keyword};
use crate::console::{Answer, Viewer};
use crate::extract::Params;
use ferrymq_auth::Permission;
use ferrymq_router::manage::{
    BlockedReason, Figures, Listing, Manager, QueueRef, QueueView, Stage, SubscriptionView,
};

const CONSUMERS_SHOWN: usize = 8;

/// A queue or a subscription, which the console shows alike.
pub(crate) struct Source {
    pub which: QueueRef,
    pub name: String,
    pub figures: Figures,
    pub paused: bool,
    pub(crate) holds_dead_letters: bool,
    is_temporary: bool,
    subscription: Option<SubscriptionView>,
}

/// What the user may do with a [`Source`].
#[derive(Clone, Copy)]
pub(super) struct Powers {
    pub(super) send: bool,
    pub(super) consume: bool,
    pub(super) manage: bool,
}

pub(crate) async fn show(
    Extension(manager): Viewer,
    Subject(which): Subject,
    Params(filter): Params<Filter>,
) -> Answer {
    let source = Source::find(&manager, which).await?;
    let powers = source.powers(&manager).await;
    let browser = Browser::new(&manager, &source, powers, filter);
    let title = html! {
        (source.name) " " span #status data-live { (source.status()) (source.tags()) }
    };
    let content = html! {
        (heading(Some(source.crumbs()), title, actions(&source, powers)))
        @if let Some(selector) = source.subscription.as_ref().and_then(|it| it.selector.as_ref()) {
            p.muted { "It collects only messages that match " (code(selector)) }
        }
        (tiles(&source.figures))
        (diagnosis(&manager, &source, powers).await?)
        (browser.show().await?)
        (consumers(&manager, &source).await?)
        (charts(&manager.history(Some(&source.which)).await?))
    };
    Ok(Screen::new(source.section(), &source.name, content).live_from(&browser.poll()))
}

fn actions(source: &Source, powers: Powers) -> Markup {
    let act = |verb: Verb, class, label| button(&verb.link(&source.which), class, label, &[]);
    html! {
        @if powers.manage && source.holds_dead_letters && source.figures.messages > 0 {
            // With a key, so that when it goes, no other button takes on its place and its focus.
            div data-key="replay" {
                @let link = Verb::Replay.link(&source.which);
                (button(&link, "primary", "Replay all", &[("scope", "all")]))
            }
        }
        @if let QueueRef::Queue(name) = &source.which && powers.send && !source.holds_dead_letters {
            a.button href=(Link::send(Kind::Queue, name)) { "Send" }
        }
        @if powers.manage {
            @if source.paused { (act(Verb::Resume, "primary", "Resume")) }
            @else { (act(Verb::Pause, "", "Pause")) }
            (act(Verb::Purge, "danger", "Purge"))
            @if !source.is_temporary { (act(Verb::Destroy, "danger", "Delete")) }
        }
    }
}

/// A line for each stage that has messages, with what the first of them is waiting for.
async fn diagnosis(manager: &Manager, source: &Source, powers: Powers) -> Result<Markup, Refusal> {
    let obstacles = source.blocked_reasons(manager).await?;
    Ok(html! {
        div #diagnosis data-live {
            @if !obstacles.is_empty() {
                section.card {
                    div.toolbar {
                        h2 { "Why messages wait" } span.muted { "Judged by the first of each kind" }
                    }
                    @for (stage, blocked_reason) in obstacles {
                        @let reason = Reason::new(manager, blocked_reason);
                        @let link = Link::queue(&source.which).with("state", keyword(stage));
                        div.finding data-key=(keyword(stage)) {
                            a href=[powers.consume.then_some(link)] {
                                b { (count(source.count(stage))) } " " (keyword(stage))
                            }
                            span { (reason.brief()) }
                            span { (reason.advice) }
                        }
                    }
                }
            }
        }
    })
}

async fn consumers(manager: &Manager, source: &Source) -> Result<Markup, Refusal> {
    let first = Listing { limit: CONSUMERS_SHOWN, ..Listing::default() };
    let page = manager.consumers(Some(&source.which), &first).await?;
    Ok(html! {
        div #consumers data-live {
            @if !page.items.is_empty() {
                section.card {
                    div.toolbar {
                        h2 { "Consumers" }
                        @if let Some(total) = page.next.and(page.total) {
                            a href=(Link::about("consumers", &source.which)) {
                                "All " (count(total))
                            }
                        }
                    }
                    div.rows {
                        table {
                            thead { tr { (consumer_columns(false)) } }
                            tbody { @for it in &page.items { (consumer_row(manager, it, false)) } }
                        }
                    }
                }
            }
        }
    })
}

impl Source {
    pub(crate) async fn find(manager: &Manager, which: QueueRef) -> Result<Self, Refusal> {
        match which {
            QueueRef::Queue(name) => manager.queue(&name).await.map(Self::from),
            QueueRef::Subscription(id) => manager.subscription(id).await.map(Self::from),
        }
    }

    pub(crate) fn section(&self) -> Section {
        match self.which {
            QueueRef::Queue(_) if self.holds_dead_letters => Section::DEAD_LETTERS,
            QueueRef::Queue(_) => Section::QUEUES,
            QueueRef::Subscription(_) => Section::SUBSCRIPTIONS,
        }
    }

    pub(super) async fn powers(&self, manager: &Manager) -> Powers {
        Powers {
            send: manager.may(Permission::Send, &self.which).await,
            consume: manager.may(Permission::Consume, &self.which).await,
            manage: manager.may(Permission::Manage, &self.which).await,
        }
    }

    /// What holds back the first message at each stage. Nothing while all goes briskly, since that
    /// would only flicker, and nothing for dead letters, which are there to wait.
    pub(super) async fn blocked_reasons(
        &self,
        manager: &Manager,
    ) -> Result<Vec<(Stage, BlockedReason)>, Refusal> {
        let Figures { messages, consumers, delayed, .. } = self.figures;
        let is_brisk = !self.paused && consumers > 0 && delayed == 0 && !is_overdue(&self.figures);
        if is_brisk || messages == 0 || self.holds_dead_letters {
            return Ok(Vec::new());
        }
        let mut obstacles = manager.diagnose(&self.which).await?;
        obstacles.retain(|(_, blocked_reason)| *blocked_reason != BlockedReason::Turn);
        Ok(obstacles)
    }

    pub(super) fn count(&self, stage: Stage) -> usize {
        match stage {
            Stage::Ready => self.figures.ready,
            Stage::Delayed => self.figures.delayed,
            Stage::Unacknowledged => self.figures.unacknowledged,
        }
    }

    /// Changes whenever a message comes, goes, or gets a new reason to wait.
    pub(super) fn version(&self) -> u64 {
        let Figures { ready, delayed, unacknowledged, consumers, counts, .. } = self.figures;
        let state = (ready, delayed, unacknowledged, consumers, counts, self.paused);
        xxhash_rust::xxh3::xxh3_64(format!("{state:?}").as_bytes())
    }

    pub(super) fn status(&self) -> Markup {
        status(&self.figures, self.paused, self.holds_dead_letters)
    }

    pub(super) fn tags(&self) -> Markup {
        let subscription = self.subscription.as_ref();
        let tags = [
            self.is_temporary.then(|| "temporary".into()),
            subscription.filter(|it| it.durable).map(|_| "durable".into()),
            subscription.filter(|it| it.shared).map(|_| "shared".into()),
            subscription.and_then(|it| it.client_id.as_ref()).map(|id| clip(id, 40)),
        ];
        html! { @for tag in tags.into_iter().flatten() { " " span.tag { (tag) } } }
    }

    pub(super) fn crumbs(&self) -> Markup {
        html! {
            (crumb(self.section()))
            @for topic in self.subscription.iter().flat_map(|it| &it.topics) {
                a href=(Link::topic(topic)) { (clip(topic, 60)) }
            }
        }
    }
}

impl From<QueueView> for Source {
    fn from(queue: QueueView) -> Self {
        Self {
            name: clip(&queue.name, 2000),
            which: QueueRef::Queue(queue.name),
            figures: queue.figures,
            paused: queue.paused,
            holds_dead_letters: queue.dead_letters,
            is_temporary: queue.temporary,
            subscription: None,
        }
    }
}

impl From<SubscriptionView> for Source {
    fn from(subscription: SubscriptionView) -> Self {
        Self {
            which: QueueRef::Subscription(subscription.id),
            name: subscription_name(&subscription),
            figures: subscription.figures,
            paused: subscription.paused,
            holds_dead_letters: false,
            is_temporary: false,
            subscription: Some(subscription),
        }
    }
}
