//! One type for a queue or a subscription, so that pages can show both in the same way.

use ferrymq_auth::Permission;
use ferrymq_jms::Refusal;
use ferrymq_router::manage::{
    BlockedReason, Figures, Manager, QueueOrSubscription, QueueRef, QueueSnapshot, QueueStatus,
    ReadAllowance, Stage, SubscriptionSnapshot,
};
use maud::{Markup, html};

use super::blocked_reasons::status_label;
use super::format::clip;
use super::layout::NavSection;
use super::urls::Link;
use super::widgets::{crumb, subscription_name};

/// The name, figures and flags of a queue or a subscription.
pub(super) struct QueueSummary {
    pub(super) queue_ref: QueueRef,
    pub(super) name: String,
    pub(super) figures: Figures,
    pub(super) status: QueueStatus,
    pub(super) paused: bool,
    pub(super) holds_dead_letters: bool,
    pub(super) is_temporary: bool,
    pub(super) is_declared: bool,
    pub(super) subscription: Option<SubscriptionSnapshot>,
}

/// The permissions that the user has on a queue or subscription.
#[derive(Clone, Copy)]
pub(super) struct Permissions {
    pub(super) send: bool,
    pub(super) consume: bool,
    pub(super) manage: bool,
}

impl QueueSummary {
    pub(super) async fn find(manager: &Manager, queue_ref: QueueRef) -> Result<Self, Refusal> {
        match queue_ref {
            QueueRef::Queue(name) => manager.queue(&name).await.map(Self::from),
            QueueRef::Subscription(id) => manager.subscription(id).await.map(Self::from),
        }
    }

    /// Returns whether this is the subscription that holds a topic's retained messages.
    pub(super) fn is_retention(&self) -> bool {
        self.subscription.as_ref().is_some_and(|subscription| subscription.retained)
    }

    pub(super) fn section(&self) -> NavSection {
        match self.queue_ref {
            QueueRef::Queue(_) if self.holds_dead_letters => NavSection::DEAD_LETTERS,
            QueueRef::Queue(_) => NavSection::QUEUES,
            QueueRef::Subscription(_) => NavSection::SUBSCRIPTIONS,
        }
    }

    /// Returns the user's permissions on this queue or subscription.
    pub(super) async fn allowed(&self, manager: &Manager) -> Permissions {
        Permissions {
            send: manager.may(Permission::Send, &self.queue_ref).await,
            consume: manager.may(Permission::Consume, &self.queue_ref).await,
            manage: manager.may(Permission::Manage, &self.queue_ref).await,
        }
    }

    /// Returns the reason why the first message in each state is not being delivered.
    ///
    /// The list is empty while messages flow normally, because the reasons would only flicker. It
    /// is also empty for dead letters and retained messages, which are meant to wait.
    pub(super) async fn blocked_reasons(
        &self,
        manager: &Manager,
        allowance: &mut ReadAllowance,
    ) -> Result<Vec<(Stage, BlockedReason)>, Refusal> {
        let Figures { messages, delayed, .. } = self.figures;
        let is_flowing =
            matches!(self.status, QueueStatus::Flowing | QueueStatus::Waiting) && delayed == 0;
        if is_flowing || messages == 0 || self.holds_dead_letters || self.is_retention() {
            return Ok(Vec::new());
        }
        let mut reasons = manager.diagnose(&self.queue_ref, allowance).await?;
        reasons.retain(|(_, blocked_reason)| *blocked_reason != BlockedReason::Turn);
        Ok(reasons)
    }

    pub(super) fn count(&self, stage: Stage) -> usize {
        match stage {
            Stage::Ready => self.figures.ready,
            Stage::Delayed => self.figures.delayed,
            Stage::Unacknowledged => self.figures.unacknowledged,
        }
    }

    /// Returns a hash that changes whenever a message arrives, leaves or gets a new reason to wait.
    pub(super) fn version(&self) -> u64 {
        let Figures { ready, delayed, unacknowledged, consumers, counts, .. } = self.figures;
        let state = (ready, delayed, unacknowledged, consumers, counts, self.paused);
        xxhash_rust::xxh3::xxh3_64(format!("{state:?}").as_bytes())
    }

    pub(super) fn status(&self) -> Markup {
        let (tone, name) = status_label(self.status);
        tone.badge(name)
    }

    pub(super) fn tags(&self) -> Markup {
        let subscription = self.subscription.as_ref();
        let tags = [
            self.is_temporary.then(|| "temporary".into()),
            self.is_declared.then(|| "declared".into()),
            subscription.filter(|subscription| subscription.durable).map(|_| "durable".into()),
            subscription.filter(|subscription| subscription.shared).map(|_| "shared".into()),
            subscription
                .and_then(|subscription| subscription.client_id.as_ref())
                .map(|id| clip(id, 40)),
        ];
        html! { @for tag in tags.into_iter().flatten() { " " span.tag { (tag) } } }
    }

    /// Renders the breadcrumbs that lead to this queue or subscription.
    pub(super) fn crumbs(&self) -> Markup {
        html! {
            (crumb(self.section()))
            @for topic in self.subscription.iter().flat_map(|subscription| &subscription.topics) {
                a href=(Link::topic(topic)) { (clip(topic, 60)) }
            }
        }
    }
}

impl From<QueueSnapshot> for QueueSummary {
    fn from(queue: QueueSnapshot) -> Self {
        Self {
            name: clip(&queue.name, 2000),
            queue_ref: QueueRef::Queue(queue.name),
            figures: queue.figures,
            status: queue.status,
            paused: queue.paused,
            holds_dead_letters: queue.dead_letters,
            is_temporary: queue.temporary,
            is_declared: queue.declared,
            subscription: None,
        }
    }
}

impl From<SubscriptionSnapshot> for QueueSummary {
    fn from(subscription: SubscriptionSnapshot) -> Self {
        Self {
            queue_ref: QueueRef::Subscription(subscription.id),
            name: subscription_name(&subscription),
            figures: subscription.figures,
            status: subscription.status,
            paused: subscription.paused,
            holds_dead_letters: false,
            is_temporary: false,
            is_declared: subscription.declared,
            subscription: Some(subscription),
        }
    }
}

impl From<QueueOrSubscription> for QueueSummary {
    fn from(either: QueueOrSubscription) -> Self {
        match either {
            QueueOrSubscription::Queue(queue) => queue.into(),
            QueueOrSubscription::Subscription(subscription) => subscription.into(),
        }
    }
}
