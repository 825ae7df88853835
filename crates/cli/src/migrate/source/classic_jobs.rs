//! Moves the jobs of Classic's scheduler, which are in no queue.
//!
//! On request, the scheduler copies each job's message to a reply queue. The copy is sent to
//! FerryMQ with the job's id as its duplicate id, and the job is removed once FerryMQ has it.

use std::collections::HashMap;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use ferrymq_amqp::codec::Attach;
use ferrymq_amqp::message::write_value;
use ferrymq_jms::{Timestamp, Value};
use ferrymq_system::clock;
use serde::Deserialize;

use super::classic;
use super::classic_origins::OriginalDestinations;
use super::jolokia::Jolokia;
use crate::failure::Failure;
use crate::migrate::inventory::Placement;
use crate::migrate::message::Message;
use crate::migrate::report::Outcome;
use crate::migrate::transfer::{BATCH_SIZE, Migration, OWED_WAIT};

const MANAGEMENT: &str = "topic://ActiveMQ.Scheduler.Management";
const JOB_ID: &str = "scheduledJobId";
/// The offset of every time zone is a multiple of this many milliseconds.
const ZONE_STEP: i64 = 15 * 60 * 1000;

/// A job as the scheduler's MBean shows it. Its times are in whole seconds, in the broker's zone.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Job {
    job_id: String,
    cron_entry: String,
    start: String,
    next: String,
    delay: i64,
    period: i64,
    /// How many firings follow the next one, or -1 for no limit.
    repeat: i32,
}

/// Returns the scheduler's jobs by their ids.
pub(super) async fn list(jolokia: &Jolokia, mbean: &str) -> Result<HashMap<String, Job>, Failure> {
    // Jolokia writes a table as nested objects, with one level for each column.
    let (mut levels, mut jobs) =
        (vec![jolokia.read(mbean, "AllJobs".into()).await?], HashMap::new());
    while let Some(level) = levels.pop() {
        match level {
            row if row["jobId"].is_string() => {
                let job: Job = serde_json::from_value(row)
                    .map_err(|why| Failure::other(format!("cannot read a scheduled job: {why}")))?;
                jobs.insert(job.job_id.clone(), job);
            }
            serde_json::Value::Object(entries) => levels.extend(entries.into_values()),
            other => {
                let why = format!("Jolokia has cut the list of scheduled jobs short, at {other}");
                return Err(Failure::other(why).and("raise its maxDepth and maxObjects"));
            }
        }
    }
    Ok(jobs)
}

pub(super) async fn move_all(
    jolokia: &Jolokia,
    scheduler: &str,
    migration: &Migration<'_>,
    outcome: &mut Outcome,
) -> Result<(), Failure> {
    let mut jobs = list(jolokia, scheduler).await?;
    if jobs.is_empty() {
        return Ok(());
    }
    let mut to = migration.target.sender(&Placement::Various).await?;
    let mut from = migration.source.connect(None).await?;
    let (copies, reply_to) = from.temporary_queue().await?;
    let requests = from.attach(Attach::sender("requests", MANAGEMENT)).await?;
    let mut queues = classic::temporary_queues(jolokia).await?.into_iter();
    let own = queues
        .find(|(_, queue)| queue["Name"].as_str().is_some_and(|name| reply_to.ends_with(name)));
    let (mbean, _) = own.ok_or_else(|| Failure::other("--from-api is not the broker at --from"))?;
    let browse = request("BROWSE", |message| message.properties.reply_to = Some(&reply_to));
    from.send_all(requests, &[browse]).await?.into_iter().collect::<Result<(), _>>()?;

    let mut origins = OriginalDestinations::new(jolokia, &mbean);
    while !jobs.is_empty() && !migration.stopping.is_cancelled() {
        from.keep_alive(origins.look_ahead()).await?;
        let batch = to.client.keep_alive(from.receive(copies, BATCH_SIZE, OWED_WAIT)).await?;
        if batch.is_empty() {
            break;
        }
        let destinations = from.keep_alive(origins.of(&batch)).await?;
        let (mut ids, mut messages) = (Vec::new(), Vec::new());
        for (copy, destination) in batch.iter().zip(&destinations) {
            from.accept(copy);
            // A copy that names no listed job is passed over. Its job stays, and is counted later.
            let Ok(message) = Message::parse(&copy.payload) else { continue };
            let job = message.property(JOB_ID).and_then(|id| jobs.remove(id.as_str()?));
            let Some(job) = job else { continue };
            let destination =
                destination.as_deref().ok_or("its destination is temporary or unknown");
            match destination.and_then(|destination| reschedule(message, &job, destination)) {
                Ok(message) => {
                    ids.push(job.job_id);
                    messages.push(message);
                }
                Err(why) => outcome.refuse(Some(job.job_id), why.into()),
            }
        }
        let results = from.keep_alive(to.client.send_all(to.id, &messages)).await?;
        let mut removals = Vec::new();
        for (id, result) in ids.into_iter().zip(results) {
            match result {
                Ok(()) => {
                    removals.push(request("REMOVE", |removal| removal.set_property(JOB_ID, &id)))
                }
                Err(why) => outcome.refuse(Some(id), why.reason),
            }
        }
        from.send_all(requests, &removals).await?.into_iter().collect::<Result<(), _>>()?;
        outcome.moved += removals.len() as u64;
        migration.progress.inc(removals.len() as u64);
    }
    from.close().await?;
    to.client.close().await
}

/// Encodes a request to the scheduler. `complete` adds what the action needs.
fn request<'a>(action: &str, complete: impl FnOnce(&mut Message<'a>)) -> Bytes {
    let mut message = Message::default();
    message.set_property("AMQ_SCHEDULER_ACTION", &action);
    complete(&mut message);
    let mut encoded = message.encode().to_vec();
    write_value(&"", &mut encoded);
    encoded.into()
}

/// Turns the scheduler's copy into a message that continues the job in FerryMQ.
fn reschedule<'a>(
    mut message: Message<'a>,
    job: &Job,
    destination: &'a str,
) -> Result<Bytes, &'static str> {
    let (sent, now) = (message.properties.creation_time, clock::now());
    let lifetime =
        message.properties.absolute_expiry_time.zip(sent).map(|(end, sent)| end.since(sent));
    // The copy is never persistent, and its type is always `Advisory`.
    (message.header.durable, message.properties.subject) = (true, None);
    message.properties.to = Some(destination);
    message.set_annotation("x-opt-jms-dest", None);
    message.set_duplicate_id(&job.job_id);
    message.remove_relative_schedule();
    // Classic counts a time to live from each firing. A schedule in FerryMQ does so too.
    let mut lifetime_start = now;
    // Classic leaves the scheduling properties out of an AMQP message, so they come from the job.
    let mut is_repeated = job.repeat != 0;
    if matches!(&*job.cron_entry, "" | "null") {
        let due = sent.and_then(|sent| next_firing(job, sent));
        let due = due.ok_or("it has no timestamp from which to tell the broker's time zone")?;
        message.set_annotation("x-opt-delivery-time", Some(Value::Long(due.millis())));
        // A delayed message would reach only the subscribers that a topic has now. A schedule that
        // fires once reaches those that it has then, as in Classic.
        is_repeated |= !destination.starts_with("/queue");
        if !is_repeated {
            lifetime_start = due.max(now);
        }
    } else {
        message.set_property("AMQ_SCHEDULED_CRON", &job.cron_entry);
        if job.delay > 0 {
            message.set_property("AMQ_SCHEDULED_DELAY", &Value::Long(job.delay));
        }
    }
    if is_repeated {
        message.set_property("AMQ_SCHEDULED_PERIOD", &Value::Long(job.period.max(1)));
        message.set_property("AMQ_SCHEDULED_REPEAT", &Value::Int(job.repeat));
    }
    message.remove_expiry();
    message.properties.absolute_expiry_time = lifetime.map(|lifetime| lifetime_start + lifetime);
    Ok(message.encode())
}

/// Returns when a job fires next. The MBean does not name the broker's time zone, so its offset is
/// taken from the time at which the job's message was `sent`.
fn next_firing(job: &Job, sent: Timestamp) -> Option<Timestamp> {
    let local = |text: &str| {
        let time = humantime::parse_rfc3339_weak(text).ok()?.duration_since(UNIX_EPOCH).ok()?;
        i64::try_from(time.as_millis()).ok()
    };
    let offset =
        |local: i64, near: i64| (local - near + ZONE_STEP / 2).div_euclid(ZONE_STEP) * ZONE_STEP;
    let (start, next) = (local(&job.start)?, local(&job.next)?);
    let first = (sent + Duration::from_millis(job.delay.max(0).unsigned_abs())).millis();
    // A single firing gives the offset at its own time, which allows for daylight saving time.
    let is_single = job.repeat == 0 && job.period == 0;
    let next = next - if is_single { offset(next, first) } else { offset(start, sent.millis()) };
    // The message's own time has milliseconds, which keep jobs in order within a second.
    Timestamp::from_millis(if (first - next).abs() < 2000 { first } else { next + 999 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_firing_does_not_depend_on_the_brokers_time_zone() {
        const HOUR: i64 = 3_600_000;
        // The job was sent at 12:00:00.250 UTC on 1 January 2030.
        let noon = 1_893_499_200_000;
        let due = |start: &str, next: &str, delay, period| {
            let [start, next] = [start, next].map(|time| format!("2030-01-01 {time}"));
            let (job_id, cron_entry) = Default::default();
            let job = Job { job_id, cron_entry, start, next, delay, period, repeat: 0 };
            next_firing(&job, Timestamp::from_millis(noon + 250).unwrap()).unwrap().millis() - noon
        };
        assert_eq!(due("17:30:00", "18:30:00", HOUR, 0), HOUR + 250);
        // The clocks go forward before the job is due.
        assert_eq!(due("07:00:00", "09:00:00", HOUR, 0), HOUR + 250);
        // The sender's clock is a minute slow.
        assert_eq!(due("12:01:00", "13:01:00", HOUR, 0), HOUR + 60_999);
        assert_eq!(due("07:00:00", "10:00:00", 0, HOUR), 3 * HOUR + 999);
    }
}
