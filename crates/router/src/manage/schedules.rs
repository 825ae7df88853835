//! Lists and cancels repeating and cron schedules.

use ferrymq_auth::Permission;
use ferrymq_jms::{Address, Condition, MessageId, Refusal};
use tracing::info;

use super::index::{ListQuery, Page};
use super::manager::Manager;
use crate::names;
use crate::schedules::Entry;

/// One schedule. Times are milliseconds since the Unix epoch.
#[derive(Clone, Debug)]
pub struct ScheduleSnapshot {
    /// The id of the schedule, which is that of the message that asked for it.
    pub id: String,
    /// The address that the messages go to.
    pub destination: String,
    /// The user who sent the message.
    pub user: Option<String>,
    /// The cron expression that starts each series.
    pub cron: Option<String>,
    /// The wait between two messages of a series.
    pub period_ms: u64,
    /// How many messages follow the first of a series, unless the series never ends.
    pub repeat: Option<u64>,
    /// When the message arrived.
    pub created: i64,
    /// When the next firing is due.
    pub next: i64,
    /// How many messages have been sent.
    pub fired: u64,
    /// The size of the message.
    pub size: usize,
    /// Whether the messages are persistent.
    pub persistent: bool,
    /// Why the firing that is due cannot happen.
    pub blocked: Option<String>,
}

impl Manager {
    /// Returns a page of the schedules that the user may see, oldest first. The query searches their
    /// addresses, and its order is ignored.
    pub async fn schedules(&self, query: &ListQuery) -> Page<ScheduleSnapshot> {
        let (scheduler, search) = (&self.router().scheduler, query.search_text());
        let is_unfiltered = search.is_empty() && self.user().is_admin();
        let is_listed = |entry: &Entry| {
            is_unfiltered
                || self.can_see_schedule(entry) && address(entry).to_lowercase().contains(&search)
        };
        let (mut items, mut count, mut after) = (Vec::new(), 0, None);
        let on_page = query.offset..query.offset.saturating_add(query.limit());
        let is_complete = loop {
            after = scheduler.scan(after, |entry| {
                if is_listed(entry) {
                    items.extend(on_page.contains(&count).then(|| snapshot(entry)));
                    count += 1;
                }
            });
            if after.is_none() || count > on_page.end && (is_unfiltered || !query.needs_total) {
                break after.is_none();
            }
            tokio::task::yield_now().await;
        };
        let total = is_complete.then_some(count).or(is_unfiltered.then(|| scheduler.len()));
        Page { items, next: (count > on_page.end).then_some(on_page.end), total }
    }

    /// Returns one schedule.
    pub fn schedule(&self, id: MessageId) -> Result<ScheduleSnapshot, Refusal> {
        self.read_schedule(id, |entry| Ok(snapshot(entry)))
    }

    /// Cancels a schedule, and returns once that is durable. The messages that it has sent remain.
    pub async fn cancel_schedule(&self, id: MessageId) -> Result<(), Refusal> {
        self.read_schedule(id, |entry| self.check_cancellation(entry))?;
        match self.cancel_all(&[id]).await {
            0 => Err(not_found(id)),
            _ => Ok(()),
        }
    }

    /// Cancels the schedules that go to the address `to` and belong to `user`, and returns how many
    /// there were. A schedule that the caller may see but not cancel stops this with a refusal.
    pub async fn cancel_schedules(
        &self,
        to: Option<&str>,
        user: Option<&str>,
    ) -> Result<usize, Refusal> {
        if to.is_none() && user.is_none() {
            return Err(Condition::Invalid.because("name a destination, a user or both"));
        }
        let to = to.map(|to| names::resolve(self.router(), to, None)).transpose()?;
        if let Some(to) = &to
            && to.targets().iter().any(|target| target.destination.is_pattern())
        {
            return Err(Condition::Invalid.because(format!("{to} has a wildcard")));
        }
        let is_selected = |entry: &Entry| {
            to.as_ref().is_none_or(|to| to.targets().contains(&entry.target()))
                && user.is_none_or(|user| entry.schedule.user.as_deref() == Some(user))
                && self.can_see_schedule(entry)
        };
        let (mut cancelled, mut after) = (0, None);
        loop {
            let mut selected = Vec::new();
            after = self.router().scheduler.scan(after, |entry| {
                let checked = || self.check_cancellation(entry).map(|()| entry.id());
                selected.extend(is_selected(entry).then(checked));
            });
            let ids = selected.into_iter().collect::<Result<Vec<_>, _>>().map_err(|refusal| {
                refusal.condition.because(format!("stopped after {cancelled} schedules: {refusal}"))
            })?;
            cancelled += self.cancel_all(&ids).await;
            if after.is_none() {
                return Ok(cancelled);
            }
            tokio::task::yield_now().await;
        }
    }

    async fn cancel_all(&self, ids: &[MessageId]) -> usize {
        let (router, mut effects) = (self.router(), self.new_effects());
        let count = ids.iter().filter(|id| router.scheduler.cancel(**id, &mut effects)).count();
        router.disk.stage(&mut effects);
        if let Some(first) = ids.first() {
            let user = self.user().name().map(|name| &**name);
            info!(user, schedules = count, %first, "an operator cancelled schedules");
        }
        router.disk.written(&effects).await;
        count
    }

    fn read_schedule<T>(
        &self,
        id: MessageId,
        read: impl FnOnce(&Entry) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let read_if_visible = |entry: &Entry| self.can_see_schedule(entry).then(|| read(entry));
        self.router().scheduler.get(id, read_if_visible).flatten().ok_or_else(|| not_found(id))?
    }

    fn can_see_schedule(&self, entry: &Entry) -> bool {
        self.check_schedule(None, entry).is_ok()
    }

    fn check_cancellation(&self, entry: &Entry) -> Result<(), Refusal> {
        self.check_schedule(Some(Permission::Manage), entry)
    }

    /// Refuses unless the schedule is the user's own, or the user has the `needed` permission on its
    /// destination.
    fn check_schedule(&self, needed: Option<Permission>, entry: &Entry) -> Result<(), Refusal> {
        let owner = entry.schedule.user.as_deref();
        if owner.is_some() && owner == self.user().name().map(|name| &**name) {
            return Ok(());
        }
        let mut target = entry.target();
        target.destination = self.router().network.without_node(&target.destination);
        self.check_target(needed, &target)
    }
}

fn address(entry: &Entry) -> String {
    Address::from(entry.target()).to_string()
}

fn snapshot(entry: &Entry) -> ScheduleSnapshot {
    let Entry { message, schedule, blocked, .. } = entry;
    ScheduleSnapshot {
        id: entry.id().to_string(),
        destination: address(entry),
        user: schedule.user.clone(),
        cron: schedule.cron.clone(),
        period_ms: schedule.period_ms,
        repeat: schedule.repeat,
        created: message.metadata().arrived.millis(),
        next: schedule.next,
        fired: schedule.fired,
        size: message.encoded().len(),
        persistent: schedule.persistent,
        blocked: blocked.as_ref().map(|blocked| blocked.reason.clone()),
    }
}

fn not_found(id: MessageId) -> Refusal {
    Condition::NotFound.because(format!("there is no schedule with the id {id}"))
}
