//! The load generator's client of core NATS, a simpler broker that serves as a reference.

use bytes::{Buf, BytesMut};
use ferrymq_jms::Output;
use memchr::memchr;

use super::Error;
use super::client::{Client, Plan, Status, Subscription, Target};
use super::options::KEY;
use super::payload::Stamp;
use super::shared::Shared;
use super::template::{Fields, Template};
use super::verifier::ReceivedMessage;

/// The server answers in order, so its `PONG` confirms every command before this one.
const PING: &[u8] = b"PING\r\n";

pub(super) struct NatsClient<'a> {
    shared: &'a Shared,
    subscriptions: Vec<Subscription>,
    template: Option<Template>,
    status: Status,
}

impl<'a> NatsClient<'a> {
    pub(super) fn new(shared: &'a Shared, plan: Plan<'a>, output: &mut Output) -> Self {
        let frames = output.frames();
        frames.extend_from_slice(b"CONNECT {\"verbose\":false}\r\n");
        // The members of a queue group compete for its messages, as the consumers of a queue do.
        let group = if shared.options.fan_out { "" } else { "perf " };
        for (index, Subscription { address, .. }) in plan.subscriptions.iter().enumerate() {
            frames.extend_from_slice(format!("SUB {address} {group}{index}\r\n").as_bytes());
        }
        frames.extend_from_slice(PING);
        let template = Template::of(shared, &plan, encode);
        Self { shared, subscriptions: plan.subscriptions, template, status: Status::default() }
    }

    /// Checks a message. `arguments` is the rest of its `MSG` line: the subject, the subscription id
    /// and the size.
    #[inline]
    fn read(&self, arguments: &[u8], body: &[u8]) -> Option<ReceivedMessage> {
        let id = arguments.rsplit(|byte| *byte == b' ').nth(1)?;
        let index: usize = str::from_utf8(id).ok()?.parse().ok()?;
        let stamp = self.shared.payload.decode(body.strip_suffix(b"\r\n")?)?;
        Some(ReceivedMessage { subscription: self.subscriptions.get(index)?.number, stamp })
    }
}

impl Client for NatsClient<'_> {
    fn handle_input(
        &mut self,
        input: &mut BytesMut,
        messages: &mut Vec<ReceivedMessage>,
        output: &mut Output,
    ) -> Result<(), Error> {
        while let Some(end) = memchr(b'\n', input) {
            let (line, mut size) = (input[..end].trim_ascii_end(), end + 1);
            if let Some(arguments) = line.strip_prefix(b"MSG ") {
                size += self.shared.payload.size() + 2;
                let Some(body) = input.get(end + 1..size) else { break };
                messages.push(self.read(arguments, body).ok_or(Error::Altered)?);
            } else if let Some(reason) = line.strip_prefix(b"-ERR ") {
                return Err(Error::Refused(String::from_utf8_lossy(reason).into_owned()));
            } else if line == b"PING" {
                output.frames().extend_from_slice(b"PONG\r\n");
            } else if line == b"PONG" {
                self.status.closed = std::mem::replace(&mut self.status.ready, true);
            }
            input.advance(size);
        }
        Ok(())
    }

    fn credit(&self) -> u64 {
        u64::MAX
    }

    fn send(&mut self, stamps: &[Stamp], output: &mut Output) {
        let Some(template) = &mut self.template else { return };
        for stamp in stamps {
            let (head, tail) = template.patch(self.shared, *stamp, 0);
            output.frames().extend_from_slice(head);
            output.share(tail, tail);
        }
    }

    fn heart_beat(&mut self, _: &mut Output) {}

    fn close(&mut self, output: &mut Output) {
        output.frames().extend_from_slice(PING);
    }

    fn status(&self) -> Status {
        self.status
    }
}

fn encode(_: &Shared, target: Target<'_>, fields: Fields<'_>) -> Vec<u8> {
    let subject = target.address.replace(KEY, fields.key);
    [format!("PUB {subject} {}\r\n", fields.body.len()).as_bytes(), fields.body, b"\r\n"].concat()
}
