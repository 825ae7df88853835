//! The whole broker, its storage and its connections.

use super::figures::FiguresView;

view! {
    /// The totals of the whole broker. The counters include queues that no longer exist.
    pub struct Overview from BrokerSnapshot {
        /// The version of FerryMQ.
        version: String,
        /// The time at which the broker started.
        started: i64,
        /// The number of open connections.
        connections: usize,
        /// The number of queues.
        queues: usize,
        /// The number of topics and wildcard patterns that have subscriptions.
        topics: usize,
        /// The number of subscriptions.
        subscriptions: usize,
        /// The number of messages in dead-letter queues.
        dead_letters: usize,
        /// The number of messages that were accepted. Each counts once, however many subscriptions
        /// get it.
        #[serde(default)]
        published: u64,
        /// The number of those per second.
        #[serde(default)]
        published_rate: f64,
        /// The number of messages that topics retain.
        #[serde(default)]
        retained: usize,
        /// The size of those messages.
        #[serde(default)]
        retained_bytes: usize,
        /// The number of repeating and cron schedules.
        #[serde(default)]
        schedules: usize,
        /// The number of those that cannot send the message that is due.
        #[serde(default)]
        blocked_schedules: usize,
        /// The number of sends that repeated a duplicate id.
        duplicates: u64,
        /// The number of sends and commits that were refused.
        refused: u64,
        /// The number of messages that were dropped because their temporary destination no longer
        /// existed, because their delivery from one failed, or because they would have circled among
        /// dead-letter queues.
        dropped: u64,
        /// The memory that messages use.
        memory_used: usize,
        /// The memory that messages may use.
        memory_limit: usize,
        /// The memory that queues, their indexes and other state use.
        metadata_used: usize,
        /// The memory that they may use.
        metadata_limit: usize,
        /// The number of damaged messages that an operator has yet to deal with.
        damaged: usize,
        /// The number of XA branches that are prepared and have not ended.
        in_doubt: usize,
        /// For how long the oldest of them has been prepared, or null if there is none.
        oldest_in_doubt_ms: Option<u64>,
        /// The state of the storage, or null if the broker keeps everything in memory.
        storage: Option<StorageView> = storage.map(StorageView::from),
        /// The shortage that makes producers wait.
        shortage: Option<String>,
        /// The sum of the statistics of all queues and subscriptions.
        #[serde(flatten)]
        figures: FiguresView,
    }
}

view! {
    /// The state of the journal, and of the scratch log to which non-persistent messages are paged.
    pub struct StorageView from StorageSnapshot {
        /// The size of the journal.
        journal_bytes: u64,
        /// The size of the scratch log.
        scratch_bytes: u64,
        /// Whether `disk_free` or `journal_size` is reached, so that persistent sends wait.
        short: bool,
        /// The number of times that the journal has been synced.
        syncs: u64,
        /// The mean time to write and sync a batch, during the last second that had a sync.
        sync_latency_ms: Option<f64>,
    }
}

view! {
    /// A client's connection to a messaging port.
    pub(crate) struct ConnectionView from ConnectionSnapshot {
        id: u64,
        /// The IP address and port of the other end.
        peer: String,
        protocol: String,
        transport: String,
        /// The time at which the connection was opened.
        since: i64,
        user: Option<String>,
        client_id: Option<String>,
        /// The client library, as the client reported it.
        product: Option<String>,
    }
}
