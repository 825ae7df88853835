//! The state of a message, and the result of acting on messages.

use ferrymq_router::manage::Stage;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The state of a message in its queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = Stage)]
pub enum StateView {
    /// The message is delivered and not yet acknowledged.
    Unacknowledged,
    /// The message waits for its delivery time or for a retry.
    Delayed,
    /// The message waits for a consumer.
    Ready,
}

view! {
    /// The result of a purge, deletion, move, copy or replay.
    pub struct Handled from ActionReport {
        /// The number of messages that were deleted, moved, copied or replayed.
        done: usize,
        /// The number of selected messages that were left unchanged, plus the number of ids that
        /// were not found.
        skipped: usize,
        /// The reason why the first skipped message was skipped.
        reason: Option<String>,
        /// Whether a move or copy has created its target. It is left out otherwise.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        created: bool,
    }
}

impl From<Stage> for StateView {
    fn from(stage: Stage) -> Self {
        match stage {
            Stage::Unacknowledged => Self::Unacknowledged,
            Stage::Delayed => Self::Delayed,
            Stage::Ready => Self::Ready,
        }
    }
}

impl From<StateView> for Stage {
    fn from(state: StateView) -> Self {
        match state {
            StateView::Unacknowledged => Self::Unacknowledged,
            StateView::Delayed => Self::Delayed,
            StateView::Ready => Self::Ready,
        }
    }
}
