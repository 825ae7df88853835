//! The operations with which an operator inspects and changes the broker.
//!
//! A [`Manager`] performs them for one user, with that user's permissions. It has no state beyond
//! the router and the user, and each module here adds one group of operations to it.
//!
//! Lists and statistics come from the `StatsCache`, which is updated only while it is being read.
//! The `HourHistory` is recorded at all times, from the queues that have changed.
//! Browsing, deleting and moving messages share the `Scan`, which holds a queue's lock for one
//! batch of messages at a time, and reads paged-out messages without the lock.

mod access;
mod actions;
mod attention;
mod body_search;
mod branches;
mod browse;
mod connections;
mod consumers;
mod control;
mod dead_letter_queues;
mod diagnosis;
mod figures;
mod history;
mod hour_history;
mod index;
mod jobs;
mod lists;
mod manager;
mod move_targets;
mod progress;
mod quotas;
mod reasons;
mod recorder;
mod sampler;
mod scan;
mod schedules;
mod settings;
mod snapshots;
mod stats_cache;
mod status;

pub use self::actions::Action;
pub use self::attention::{Attention, QueueOrSubscription};
pub use self::body_search::BodySearch;
pub use self::branches::BranchSnapshot;
pub use self::browse::{BrowsePage, BrowsedMessage};
pub use self::connections::{ClientSnapshot, ConnectionSnapshot};
pub use self::control::SettingsEdit;
pub use self::dead_letter_queues::DeadLetterQueues;
pub use self::diagnosis::ReadAllowance;
pub use self::figures::{Figures, MessageCounters, Rates};
pub use self::history::HistoryPoint;
pub(crate) use self::hour_history::HourHistory;
pub use self::index::{ListQuery, Page, Sort};
pub use self::jobs::JobSnapshot;
pub(crate) use self::jobs::Jobs;
pub use self::manager::{Manager, QueueRef};
pub use self::progress::{ActionReport, JobProgress, JobState};
pub use self::quotas::{QuotaSnapshot, QuotaUse};
pub(crate) use self::reasons::ReasonCache;
pub use self::reasons::{GroupCause, ReasonCounts, ReasonGroup, ReasonGroupId};
pub use self::recorder::HistorySpan;
pub(crate) use self::recorder::record_history;
pub use self::scan::Selection;
pub use self::schedules::ScheduleSnapshot;
pub use self::snapshots::{
    BrokerSnapshot, ConsumerDetails, ConsumerSnapshot, QueueSnapshot, StorageSnapshot,
    SubscriptionSnapshot, TopicSnapshot,
};
pub(crate) use self::stats_cache::StatsCache;
pub use self::status::QueueStatus;
pub use crate::policy::{SettingInForce, SettingSource, SettingValue};
pub use crate::queue::{BlockedReason, BlockingConsumer, Cursor, Stage};
