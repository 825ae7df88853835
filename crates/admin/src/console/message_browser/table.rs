//! Renders the rows of one page of messages.

use ferrymq_router::manage::{BlockedReason, Manager};
use maud::{Markup, html};

use crate::console::blocked_reasons::{Explanation, cause};
use crate::console::format::{age, count, size};
use crate::console::message_content::{origin, preview};
use crate::console::queue_summary::QueueSummary;
use crate::console::urls::{Link, Verb};
use crate::console::widgets::{button, cell};
use crate::dead_letter_origins::OriginSubscriptions;
use crate::message::QueuedMessage;
use crate::views::messages::StateView;

pub(super) struct MessageTable<'a> {
    pub(super) manager: &'a Manager,
    pub(super) summary: &'a QueueSummary,
    /// Whether the table has a Replay column.
    pub(super) offers_replay: bool,
}

impl MessageTable<'_> {
    pub(super) async fn show(&self, rows: &[(QueuedMessage, BlockedReason)]) -> Markup {
        let why = if self.summary.holds_dead_letters { "Reason" } else { "Why it waits" };
        let ids = (rows.iter())
            .filter_map(|(queued, _)| queued.message.dead_letter.as_ref()?.subscription)
            .collect();
        let subscriptions = OriginSubscriptions::find(self.manager, ids).await;
        html! {
            div.rows data-key="table" {
                table.messages {
                    thead {
                        tr {
                            th.tick {
                                input type="checkbox" data-all aria-label="Tick all on this page";
                            }
                            th { "Message" }
                            th { (why) }
                            th.number.minor { "Failures" }
                            th.number.minor { "Size" }
                            th.number.minor { "Age" }
                            @if self.offers_replay { th.act aria-label="Replay" {} }
                        }
                    }
                    tbody {
                        @for (queued, blocked_reason) in rows {
                            (self.row(queued, *blocked_reason, &subscriptions))
                        }
                    }
                }
            }
        }
    }

    fn row(
        &self,
        queued: &QueuedMessage,
        blocked_reason: BlockedReason,
        subscriptions: &OriginSubscriptions,
    ) -> Markup {
        let (queue_ref, message) = (&self.summary.queue_ref, &queued.message);
        let dead_letter = message.dead_letter.as_ref();
        html! {
            tr data-key=(message.id) {
                td.tick {
                    input type="checkbox" form="chosen" name="id" value=(message.id)
                        aria-label={ "Tick " (message.id) };
                }
                td.preview {
                    a href=(Link::message(queue_ref, queued)) { (preview(&message.body)) }
                }
                td.why {
                    @match dead_letter.filter(|_| queued.state == StateView::Ready) {
                        Some(letter) => {
                            (cause(&letter.reason))
                            small {
                                "from " (origin(&letter.origin, letter.subscription, subscriptions))
                            }
                        }
                        None => (Explanation::new(self.manager, blocked_reason).brief()),
                    }
                }
                (cell(&count(queued.failures), true))
                (cell(&size(message.size), true))
                (cell(&age(message.arrived), true))
                @if self.offers_replay {
                    td.act {
                        @if dead_letter.is_some() {
                            @let link = Verb::Replay.link(queue_ref).with("from", &queued.cursor);
                            (button(&link, "small", "Replay", &[("id", &message.id)]))
                        }
                    }
                }
            }
        }
    }
}
