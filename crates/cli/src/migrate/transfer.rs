//! Moves one backlog. A message is acknowledged at the source only after FerryMQ has confirmed it.

use std::collections::HashMap;
use std::time::Duration;

use ferrymq_amqp::codec::Source as Terminus;
use ferrymq_amqp::transport::{IncomingDelivery, LinkId};
use indicatif::ProgressBar;
use tokio_util::sync::CancellationToken;

use super::client::Client;
use super::inventory::{Backlog, Origin};
use super::message::Message;
use super::report::Outcome;
use super::source::Source;
use super::state::{History, State};
use super::target::Target;
use crate::failure::Failure;
use crate::output;

/// The most messages in a batch. Classic's MBeans browse only the first 400 messages of a queue.
pub(super) const BATCH_SIZE: u32 = 256;
/// The size that a batch aims for, judged by the largest message of the batch before it.
const BATCH_BYTES: usize = 16 << 20;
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
        if let Origin::ClassicScheduler { mbean } = &backlog.origin {
            return self.source.move_jobs(mbean, self, outcome).await;
        } else if backlog.count == 0 && !placement.is_subscription() {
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
        let mut from = self.receiver(&backlog.origin).await?;
        let ready = backlog.count.saturating_sub(backlog.scheduled);
        self.drain(backlog, ready, (&mut from, &mut to), outcome).await?;
        // Scheduled messages are released only once FerryMQ has been seen to take the others.
        if backlog.scheduled > 0 && outcome.refusals.is_empty() && !self.stopping.is_cancelled() {
            let released = to.client.keep_alive(self.source.release_scheduled(backlog));
            from.client.keep_alive(released).await?;
            self.drain(backlog, backlog.count, (&mut from, &mut to), outcome).await?;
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
            Origin::Queue { address, capability } => (None, "in", Some(queue(address, capability))),
            Origin::ClassicDeadLetters { address, .. } => {
                (None, "in", Some(queue(address, "queue")))
            }
            // A null source resumes the subscription as it is. Any other could empty it, if its
            // topic or selector differed.
            Origin::ClassicSubscription { client_id, name } => (Some(&**client_id), &**name, None),
            Origin::ClassicScheduler { .. } => unreachable!("scheduled jobs are not consumed"),
        };
        let mut client = self.source.connect(client_id).await?;
        Ok(Link { id: client.attach_receiver(name, terminus).await?, client })
    }

    /// Moves batches until the source is silent. `expected` includes what `outcome` already counts.
    async fn drain(
        &mut self,
        backlog: &Backlog,
        expected: u64,
        (from, to): (&mut Link, &mut Link),
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        // The first batch is small, because the size of the messages is not known yet.
        let mut size = 8;
        while !self.stopping.is_cancelled() && outcome.refusals.len() < MAX_REFUSALS {
            let is_owed = outcome.moved + (outcome.refusals.len() as u64) < expected;
            let patience = if is_owed { OWED_WAIT } else { SURPLUS_WAIT };
            let batch = to.client.keep_alive(from.client.receive(from.id, size, patience)).await?;
            let Some(largest) = batch.iter().map(|one| one.payload.len()).max() else { break };
            size = (BATCH_BYTES / largest.max(1)).clamp(1, BATCH_SIZE as usize) as u32;
            self.move_batch(backlog, &batch, (from, to), outcome).await?;
        }
        Ok(())
    }

    /// A message that cannot be moved stays unsettled, so the source takes it back at the end.
    async fn move_batch(
        &mut self,
        backlog: &Backlog,
        batch: &[IncomingDelivery],
        (from, to): (&mut Link, &mut Link),
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let origins = match &backlog.origin {
            Origin::ClassicDeadLetters { mbean, .. } => {
                Some(from.client.keep_alive(self.source.original_destinations(mbean)).await?)
            }
            _ => None,
        };
        let (mut encoded, mut sent) = (Vec::new(), Vec::new());
        for delivery in batch {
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
            let (duplicate_id, history) = self.state.add(message.fingerprint(), id.is_some());
            message.set_duplicate_id(&duplicate_id);
            message.remove_relative_schedule();
            // A dead letter may still carry the expiry that made it one.
            if origins.is_some() || message.is_rabbitmq_dead_letter() {
                message.remove_expiry();
            }
            let origin = origins.as_ref().map(|origins| original_destination(origins, &id));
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

/// Looks up a message in the result of [`Source::original_destinations`]. Classic shows an id that
/// an AMQP client has set with a prefix.
pub(super) fn original_destination<'a>(
    origins: &'a HashMap<String, String>,
    id: &Option<String>,
) -> Option<&'a str> {
    let id = id.as_ref()?;
    let spellings = ["", "ID:", "ID:AMQP_NO_PREFIX:"].map(|prefix| format!("{prefix}{id}"));
    spellings.iter().find_map(|spelling| origins.get(spelling)).map(String::as_str)
}
