//! Turns a send into a request for a schedule, and counts what the schedule holds.

use std::sync::Arc;

use bytes::Bytes;
use ferrymq_jms::{
    Address, Condition, Destination, Firing, IncomingMessage, Message, MessageId, Metadata,
    Refusal, Schedule, ScheduleRequest, Target, Timestamp,
};
use ferrymq_system::Permit;

use super::table::Entry;
use super::timing;
use crate::Router;
use crate::effects::Effects;
use crate::tenants::Tenant;

/// About how much memory a schedule takes besides its message's bytes and its names. The constant
/// covers the message's annotations and cache, and the indexes.
const SCHEDULE_SIZE: usize = size_of::<Entry>() + Message::OVERHEAD + 640;

/// The bytes of a scheduled message, with the permits that count its schedules. A schedule that is
/// refused, rolled back, cancelled or finished frees the permits by dropping the bytes.
struct CountedBytes {
    bytes: Box<[u8]>,
    _permits: ([Permit; 2], Option<Permit>),
}

impl AsRef<[u8]> for CountedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// Reads a send's request for a schedule, and reserves the room for one at each target. Returns
/// whether there is a schedule. Publishing the message then starts it.
pub(crate) fn prepare(
    router: &Router,
    effects: &Effects,
    to: &Address,
    incoming: &mut IncomingMessage,
) -> Result<bool, Refusal> {
    let now = effects.now.wall;
    let id = MessageId { epoch: u64::MAX, serial: u64::MAX };
    let metadata = Metadata { id, arrived: now, destination: to.destination().clone() };
    let message = Message::new(incoming.clone(), metadata, Arc::new(()));
    let request = ScheduleRequest::of(&message)?;
    let Some(mut schedule) = timing::plan(request, incoming.headers.deliver_at, now)? else {
        return Ok(false);
    };
    let tenant = effects.tenant.as_deref();
    schedule.persistent = incoming.headers.persistent;
    schedule.user = tenant.map(|tenant| tenant.name().into());

    let size_at = |target: &Target| {
        size_of_schedule(incoming, &schedule, &target.destination)
            + target.subscription.as_deref().map_or(0, str::len)
    };
    let size = to.targets().iter().map(size_at).sum();
    // The room is taken before it is checked, so that two senders cannot both take the last of it.
    let encoded = counted_copy(router, tenant, &incoming.encoded, size);
    check_room(router, tenant, size)?;
    check_firing(router, &message, now)?;

    incoming.encoded = encoded;
    incoming.annotate().schedule = Some(schedule.into());
    // The journal stores every schedule, and admission reserves its space for such a message even
    // if no queue is durable.
    let headers = &mut incoming.headers;
    (headers.persistent, headers.keyed, headers.deliver_at) = (true, true, None);
    Ok(true)
}

/// Returns the memory that one schedule takes.
pub(super) fn size_of_schedule(
    incoming: &IncomingMessage,
    Schedule { cron, user, subscription, .. }: &Schedule,
    destination: &Destination,
) -> usize {
    let texts = [cron, user, subscription].into_iter().flatten().map(String::len).sum::<usize>();
    let reply_to = incoming.broker_annotations.as_ref().and_then(|added| added.reply_to.as_ref());
    let names = destination.name().len() + reply_to.map_or(0, |to| to.name().len());
    SCHEDULE_SIZE + incoming.encoded.len() + texts + names
}

/// Copies a message's bytes, and counts `size` bytes for as long as the copy exists.
pub(super) fn counted_copy(
    router: &Router,
    tenant: Option<&Tenant>,
    bytes: &[u8],
    size: usize,
) -> Bytes {
    let budgets = [router.resources.metadata(), &router.scheduler.budget];
    let quota = tenant.and_then(Tenant::stored_permit).inspect(|quota| quota.add(size));
    let _permits = (budgets.map(|budget| budget.charge(size)), quota);
    Bytes::from_owner(CountedBytes { bytes: bytes.into(), _permits })
}

/// Checks that no limit is exceeded, now that a schedule of `size` bytes is counted.
fn check_room(router: &Router, tenant: Option<&Tenant>, size: usize) -> Result<(), Refusal> {
    tenant.iter().try_for_each(|tenant| tenant.check_stored(0))?;
    let budget = &router.scheduler.budget;
    if budget.used() > budget.limit() {
        let limit = bytesize::ByteSize(budget.limit() as u64);
        let reason = format!("schedules may take {limit}, which is half of the limit (metadata)");
        return Err(Condition::LimitExceeded.because(reason));
    }
    router.resources.check_metadata(budget.used().saturating_sub(size), 1)
}

/// Checks that the firings, which have a few headers of their own, will be within the limits too.
/// Another node would otherwise refuse them.
fn check_firing(router: &Router, message: &Message, now: Timestamp) -> Result<(), Refusal> {
    let (id, format) = (message.metadata().id, message.incoming().format);
    let firing = Firing { schedule: id, id, timestamp: now, expires: Some(now) };
    let (encoded, limits) = (format.encode_firing(message, &firing), &router.settings.limits());
    if encoded.len() > limits.message_size {
        let limit = limits.message_size;
        let reason = format!("a firing would pass the limit of {limit} bytes (message_size)");
        return Err(Condition::TooLarge.because(reason));
    }
    format.validate(encoded, limits, now).map(drop)
}
