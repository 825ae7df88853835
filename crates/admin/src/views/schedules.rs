//! The JSON types for repeating and cron schedules.

view! {
    /// A repeating or cron schedule.
    #[schema(as = Schedule)]
    pub struct ScheduleView from ScheduleSnapshot {
        /// The id of the schedule. Each of its messages has it in the property `scheduledJobId`.
        id: String,
        /// The address that the messages go to.
        destination: String,
        /// The user who sent the message, or null if the sender had no login.
        user: Option<String>,
        /// The cron expression that starts each series of messages, or null if there is one series.
        cron: Option<String>,
        /// The wait between two messages of a series.
        period_ms: u64,
        /// How many messages follow the first of a series, or null if the series never ends.
        repeat: Option<u64>,
        /// When the schedule was created.
        created: i64,
        /// When the next message is due.
        next: i64,
        /// How many messages have been sent.
        fired: u64,
        /// The size of the message.
        size: usize,
        /// Whether the messages are persistent.
        persistent: bool,
        /// Why the message that is due cannot be sent, or null.
        blocked: Option<String>,
    }
}

impl ScheduleView {
    /// Describes when the schedule fires, such as `5 times, every 1s`.
    pub fn timing(&self) -> String {
        let series = match self.repeat {
            Some(0) => None,
            Some(repeat) => Some(format!("{} times, every ", repeat.saturating_add(1))),
            None => Some("every ".into()),
        };
        let period = std::time::Duration::from_millis(self.period_ms);
        let period = humantime_serde::re::humantime::format_duration(period);
        match (&self.cron, series) {
            (Some(cron), Some(series)) => format!("{cron}, then {series}{period}"),
            (Some(cron), None) => cron.clone(),
            (None, Some(series)) => format!("{series}{period}"),
            (None, None) => "once".into(),
        }
    }
}
