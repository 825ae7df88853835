//! Moves one backlog. A message is acknowledged at the source only after FerryMQ has confirmed it.

use std::time::Duration;

use ferrymq_amqp::codec::Source as Terminus;
use ferrymq_amqp::transport::{IncomingDelivery, LinkId};
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::inventory::{Accuracy, Backlog, Origin};
use super::message::Message;
use super::report::Outcome;
use super::room::Room;
use super::source::Source;
use super::state::{History, State};
use super::target::Target;
use crate::failure::Failure;
use crate::output;

/// The most messages in a batch. Two batches fit in the 400 messages that Classic's MBeans browse.
pub(super) const BATCH_SIZE: u32 = 200;
/// The size that a batch aims for, judged by the largest message of the batch before it.
const BATCH_BYTES: usize = 16 << 20;
/// How much of a queue's scheduled messages is held in memory to restore their order.
const RELEASED_BYTES: usize = 256 << 20;
/// A transfer stops when FerryMQ has refused this many messages, as it does for a full queue.
const MAX_REFUSALS: usize = 20;
/// How long the source may be silent while it still owes messages that it has counted.
pub(super) const OWED_WAIT: Duration = Duration::from_secs(5);
/// How long the source may be silent once it has delivered all that it has counted.
const SURPLUS_WAIT: Duration = Duration::from_millis(200);

/// What the transfers of one run share.
pub(super) struct Migration<'a> {
    pub(super) source: &'a Source,
    pub(super) target: &'a Target,
    pub(super) state: State,
    /// The room that the current backlog's target had before the transfer, if it drops messages.
    pub(super) room: Option<Room>,
    pub(super) progress: ProgressBar,
    pub(super) stopping: CancellationToken,
}

/// A connection, and the link on it that a transfer uses.
pub(super) struct Link {
    pub(super) client: Client,
    pub(super) id: LinkId,
}

impl Migration<'_> {
    /// Moves as much of `backlog` as it can. A failure does not keep other backlogs from moving.
    pub(super) async fn move_backlog(&mut self, backlog: &Backlog) -> Outcome {
        let mut outcome = Outcome::default();
        if backlog.obstacle.is_none() && !self.stopping.is_cancelled() {
            self.progress.set_message(output::escape_for_terminal(backlog.name.as_bytes(), &[]));
            outcome.failure = self.move_and_count(backlog, &mut outcome).await.err();
        }
        outcome
    }

    async fn move_and_count(
        &mut self,
        backlog: &Backlog,
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let (target, placement) = (self.target, &backlog.placement);
        let is_empty = backlog.count == 0 && backlog.accuracy != Accuracy::Drifting;
        if let Origin::ClassicScheduler { mbean } = &backlog.origin {
            return self.source.move_jobs(mbean, self, outcome).await;
        } else if is_empty && !placement.is_subscription() {
            return Ok(());
        }
        target.prepare(placement).await?;
        let before = target.arrivals(placement).await?;
        self.state.begin(&backlog.name);
        let transferred = self.transfer(backlog, outcome).await;
        let recorded = self.state.end(transferred.is_ok());
        let counted = async {
            target.finish(placement, transferred.is_ok()).await?;
            outcome.arrived = Some(target.arrivals(placement).await?.saturating_sub(before));
            Ok(())
        };
        let counted = counted.await;
        transferred.and(recorded).and(counted)
    }

    async fn transfer(&mut self, backlog: &Backlog, outcome: &mut Outcome) -> Result<(), Failure> {
        let mut to = self.target.sender(&backlog.placement).await?;
        self.room = to.client.keep_alive(self.target.room(&backlog.placement)).await?;
        if let Some(room) = self.room.as_ref().filter(|room| backlog.count > room.messages) {
            return Err(Failure::other(&room.reason));
        }
        let mut from = self.receiver(&backlog.origin).await?;
        let ready = backlog.count.saturating_sub(backlog.scheduled);
        self.drain(backlog, ready, (&mut from, &mut to), outcome).await?;
        // Scheduled messages are released only once FerryMQ has been seen to take the others.
        if backlog.scheduled > 0 && outcome.refusals.is_empty() && !self.stopping.is_cancelled() {
            let released = to.client.keep_alive(self.source.release_scheduled(backlog));
            from.client.keep_alive(released).await?;
            self.drain_released(backlog, (&mut from, &mut to), outcome).await?;
        }
        from.client.close().await?;
        // FerryMQ has confirmed every message, so a failure to close its connection is harmless.
        let _ = to.client.close().await;
        Ok(())
    }

    async fn receiver(&self, origin: &Origin) -> Result<Link, Failure> {
        let queue = |address: &String, capability: &str| Terminus {
            address: Some(address.clone()),
            capabilities: [capability].into_iter().collect(),
            ..Terminus::default()
        };
        let (client_id, name, terminus) = match origin {
            Origin::Queue { address, capability } => (None, "in", queue(address, capability)),
            Origin::ClassicDeadLetters { address, .. } => (None, "in", queue(address, "queue")),
            // Classic empties a subscription that is resumed with another topic, selector or
            // no-local flag. It does so for a null source too, which it reads as having no filter.
            Origin::ClassicSubscription(subscription) => {
                let terminus = subscription.terminus(format!("topic://{}", subscription.topic));
                (subscription.client_id.as_deref(), &*subscription.name, terminus)
            }
            Origin::ClassicScheduler { .. } => unreachable!("scheduled jobs are not consumed"),
        };
        let mut client = self.source.connect(client_id).await?;
        Ok(Link { id: client.attach_receiver(name, terminus).await?, client })
    }

    /// Moves batches until the source is silent. It has counted `expected` messages.
    async fn drain(
        &mut self,
        backlog: &Backlog,
        expected: u64,
        (from, to): (&mut Link, &mut Link),
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        // The first batch is small, because the size of the messages is not known yet.
        let mut size = 8;
        let mut origins = self.source.original_destinations(&backlog.origin);
        while self.may_continue(outcome) {
            if let Some(origins) = &mut origins {
                from.client.keep_alive(origins.look_ahead()).await?;
            }
            // A source that has delivered more than it counted may owe any number of messages.
            let is_owed = outcome.moved + outcome.refusals.len() as u64 != expected;
            let patience = if is_owed { OWED_WAIT } else { SURPLUS_WAIT };
            let batch = to.client.keep_alive(from.client.receive(from.id, size, patience)).await?;
            let Some(largest) = batch.iter().map(|one| one.payload.len()).max() else { break };
            size = (BATCH_BYTES / largest.max(1)).clamp(1, BATCH_SIZE as usize) as u32;
            let origins = match &mut origins {
                Some(origins) => Some(from.client.keep_alive(origins.of(&batch)).await?),
                None => None,
            };
            self.move_batch(backlog, &batch, origins, (from, to), outcome).await?;
        }
        Ok(())
    }

    /// Moves the scheduled messages that Artemis has released. It delivers them last first, which
    /// would reverse those that have the same delivery time, so they are gathered and turned round.
    async fn drain_released(
        &mut self,
        backlog: &Backlog,
        (from, to): (&mut Link, &mut Link),
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let (mut released, mut bytes) = (Vec::new(), 0);
        while outcome.moved + (released.len() as u64) < backlog.count && bytes < RELEASED_BYTES {
            let batch = from.client.receive(from.id, BATCH_SIZE, OWED_WAIT);
            let batch = to.client.keep_alive(batch).await?;
            if batch.is_empty() {
                break;
            }
            bytes += batch.iter().map(|one| one.payload.len()).sum::<usize>();
            released.extend(batch);
        }
        released.reverse();
        for batch in released.chunks(BATCH_SIZE as usize) {
            if self.may_continue(outcome) {
                self.move_batch(backlog, batch, None, (from, to), outcome).await?;
            }
        }
        self.drain(backlog, backlog.count, (from, to), outcome).await
    }

    fn may_continue(&self, outcome: &Outcome) -> bool {
        !self.stopping.is_cancelled() && outcome.refusals.len() < MAX_REFUSALS
    }

    /// A message that cannot be moved stays unsettled, so the source takes it back at the end.
    /// `origins` has the original destination of each message, if they are Classic's dead letters.
    async fn move_batch(
        &mut self,
        backlog: &Backlog,
        batch: &[IncomingDelivery],
        origins: Option<Vec<Option<String>>>,
        (from, to): (&mut Link, &mut Link),
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let (mut encoded, mut sent) = (Vec::new(), Vec::new());
        for (index, delivery) in batch.iter().enumerate() {
            let mut message = match Message::parse(&delivery.payload) {
                Ok(message) if delivery.format == 0 => message,
                Ok(_) => {
                    outcome.refuse(None, format!("its message-format is {}", delivery.format));
                    continue;
                }
                Err(why) => {
                    outcome.refuse(None, format!("it cannot be read: {why}"));
                    continue;
                }
            };
            let id = message.properties.message_id.as_ref().map(ToString::to_string);
            // The source may have more messages than it counted, so the room is checked for each.
            let taken = outcome.moved + sent.len() as u64;
            if let Some(room) = self.room.as_ref().filter(|room| taken >= room.messages) {
                outcome.refuse(id, room.reason.clone());
                continue;
            }
            let fingerprint = message.fingerprint();
            if backlog.placement.has_wildcard() && !message.note_topic() {
                outcome.refuse(id, "it does not name the topic that it was sent to".into());
                continue;
            }
            let (duplicate_id, history) = self.state.add(fingerprint, id.is_some());
            message.set_duplicate_id(&duplicate_id);
            message.remove_relative_schedule();
            // A dead letter may still carry the expiry that made it one.
            if origins.is_some() || message.is_rabbitmq_dead_letter() {
                message.remove_expiry();
            }
            let origin = origins.as_ref().map(|origins| origins[index].as_deref());
            if let Some(Some(origin)) = origin {
                message.set_property("originalDestination", &origin);
            }
            encoded.push(message.encode());
            sent.push((delivery, id, history, origin == Some(None)));
        }
        self.state.save()?;
        let results = from.client.keep_alive(to.client.send_all(to.id, &encoded)).await?;
        self.state.confirm(results.iter().map(Result::is_ok))?;
        for ((delivery, id, history, lacks_origin), result) in sent.into_iter().zip(results) {
            if let Err(why) = result {
                outcome.refuse(id, why.reason);
                continue;
            }
            from.client.accept(delivery);
            outcome.moved += 1;
            outcome.resent += u64::from(history == History::Resent);
            outcome.ambiguous += u64::from(history == History::Ambiguous);
            outcome.without_origin += u64::from(lacks_origin);
            self.progress.inc(1);
        }
        Ok(())
    }
}
