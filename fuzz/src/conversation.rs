//! Clients that say valid things in any order to the real router, over a journal that lags.
//!
//! A client hears only valid frames. A connection that is told to close does so. A message that a
//! queue has confirmed is there in the end, once, unless a client has had it and may have settled
//! it. When all is consumed, no memory is held.

use ferrymq_router::Principal;
use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{
    Condition, Connection, Context, DetachReason, HeapSpool, LoginRequest, LoginResult, Output,
    Phase,
};

use super::dice::Dice;
use super::samples::{now, settings};
use ferrymq_router::{ClientSession, Log, SimulatedBroker};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

/// Addresses of queues that nothing deletes.
pub(super) const QUEUES: [&str; 3] = ["/queue/a", "/queue/b", "/queue/DLQ.a"];

/// A client of one protocol.
pub(super) trait Speaker: Sized {
    /// With the broker's side of its connection. Most have their greeting in `wire`.
    fn arrive(dice: &mut Dice<'_>, wire: &mut Vec<u8>) -> (Self, Box<dyn Connection>);

    /// Appends a valid frame, which may well be out of place.
    fn say(&mut self, dice: &mut Dice<'_>, tally: &mut Tally, wire: &mut Vec<u8>);

    /// Consumes and checks each whole frame.
    fn hear(&mut self, wire: &mut BytesMut, tally: &mut Tally);
}

/// What the clients know of the messages, each of which has its number in its body.
#[derive(Default)]
pub(super) struct Tally {
    sent: u32,
    /// Sent to one of [`QUEUES`] in a way that only a consumer can undo, and confirmed.
    pub(super) confirmed: BTreeSet<u32>,
    seen: BTreeSet<u32>,
    /// Whether any client has said what could consume a message.
    pub(super) may_consume: bool,
}

impl Tally {
    /// The number and the body of a new message.
    pub(super) fn next_body(&mut self, dice: &mut Dice<'_>) -> (u32, String) {
        self.sent += 1;
        let padding =
            " ".repeat(if dice.one_in(4) { dice.pick(&[700, 700, 2200, 2200, 3100]) } else { 0 });
        (self.sent, format!("<<{}>>{padding}", self.sent))
    }

    pub(super) fn see(&mut self, message: &[u8]) {
        self.seen.extend(number(message));
    }
}

fn number(message: &[u8]) -> Option<u32> {
    let start = memchr::memmem::rfind(message, b"<<")? + 2;
    let digits = message[start..].split(|byte| *byte == b'>').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Both ends of one connection, driven in the order that the server keeps.
struct Line<S> {
    speaker: S,
    connection: Box<dyn Connection>,
    client: ClientSession,
    /// Said, and not yet read.
    said: Vec<u8>,
    input: BytesMut,
    output: Output,
    heard: BytesMut,
    has_ended: bool,
}

impl<S: Speaker> Line<S> {
    fn open(machine: &SimulatedBroker, dice: &mut Dice<'_>) -> Self {
        let mut said = Vec::new();
        let (speaker, connection) = S::arrive(dice, &mut said);
        let client =
            ClientSession::new(Arc::clone(&machine.router), Principal::Broker, machine.now);
        let (input, output, heard, has_ended) = Default::default();
        Self { speaker, connection, client, said, input, output, heard, has_ended }
    }

    fn act(
        &mut self,
        machine: &SimulatedBroker,
        act: impl FnOnce(&mut dyn Connection, &mut Context<'_>),
    ) {
        let Self { connection, client: broker, output, .. } = self;
        let context = &mut Context { now: machine.now.wall, broker, output, spool: &mut HeapSpool };
        act(&mut **connection, context);
    }

    fn is_listening(&self) -> bool {
        matches!(self.connection.phase(), Phase::Greeting | Phase::Open)
    }

    /// Moves at most `size` bytes each way.
    fn turn(&mut self, machine: &SimulatedBroker, size: usize, tally: &mut Tally) {
        self.client.begin_turn(machine.now, 0);
        if self.is_listening() && !self.client.is_congested() {
            self.read(machine, size);
        }
        self.client.flush();
        let room = if self.is_listening() { 4096usize } else { 0 };
        let mut events = Vec::new();
        self.client.collect(room.saturating_sub(self.output.remaining()), &mut events);
        self.act(machine, |connection, it| connection.handle_events(it, events.drain(..)));
        self.client.flush();
        if let Phase::Closed(ending) = self.connection.phase()
            && !std::mem::replace(&mut self.has_ended, true)
        {
            self.client.close(ending.detach_reason(), true);
        }
        self.heard.extend_from_slice(&self.output.copy_to_bytes(size.min(self.output.remaining())));
        while let Some((consumer, tags)) = self.output.pop_written() {
            self.client.settle_written(consumer, tags);
        }
        self.client.flush();
        self.speaker.hear(&mut self.heard, tally);
    }

    fn read(&mut self, machine: &SimulatedBroker, size: usize) {
        let mut input = std::mem::take(&mut self.input);
        input.extend(self.said.drain(..size.min(self.said.len())));
        self.client.begin_turn(machine.now, input.len());
        self.act(machine, |connection, context| {
            connection.handle_input(context, &mut input);
            while let Some(attempt) = connection.poll_login() {
                connection.handle_login_result(context, authenticate(&attempt));
                connection.handle_input(context, &mut input);
            }
        });
        self.input = input;
    }

    fn close(&mut self, machine: &SimulatedBroker, condition: Condition) {
        self.act(machine, |connection, it| connection.close(it, condition.because("it is time")));
        self.client.flush();
    }

    fn vanish(mut self) {
        self.client.admit_pending_sends();
        self.client.close(DetachReason::Lost, false);
    }

    fn finish(mut self, machine: &mut SimulatedBroker, tally: &mut Tally) {
        self.turn(machine, usize::MAX, tally);
        self.close(machine, Condition::ShuttingDown);
        for round in 0.. {
            if self.has_ended && self.client.is_settled() && !self.output.has_remaining() {
                break;
            }
            assert!(round < 20, "it is still {:?}", self.connection.phase());
            self.client.admit_pending_sends();
            machine.try_round(0).expect("the disk has no fault");
            self.turn(machine, usize::MAX, tally);
        }
        assert!(self.heard.trim_ascii().is_empty(), "the last frame is cut: {:?}", self.heard);
        self.vanish();
    }
}

fn authenticate(attempt: &LoginRequest) -> LoginResult {
    match attempt {
        LoginRequest::Sasl { response: None, .. } => LoginResult::Challenge(b"go on".into()),
        LoginRequest::Password { .. } => {
            LoginResult::Denied(Condition::Forbidden.because("who is that?"))
        }
        _ => LoginResult::Admitted(Vec::new()),
    }
}

pub(super) fn check<S: Speaker>(input: &[u8]) {
    let (dice, mut tally) = (&mut Dice(input), Tally::default());
    let settings = settings(dice.pick(&[1 << 20, 1 << 20, 16 << 10]));
    let mut machine =
        SimulatedBroker::boot(&SimulatedDisk::new(0), settings, Now::simulated(now()))
            .expect("it is new");
    let mut lines: [Option<Line<S>>; 2] = [None, None];
    while !dice.is_spent() {
        let step = dice.roll(256);
        let slot = &mut lines[usize::from(step % 4 == 3)];
        if let Some(line) = slot.take_if(|line| line.has_ended && !line.output.has_remaining()) {
            line.vanish();
        }
        let line = slot.get_or_insert_with(|| Line::open(&machine, dice));
        match step / 4 {
            0..32 => {
                line.speaker.say(dice, &mut tally, &mut line.said);
                line.turn(&machine, usize::MAX, &mut tally);
            }
            32..42 => line.speaker.say(dice, &mut tally, &mut line.said),
            42..46 => line.turn(&machine, dice.roll(256), &mut tally),
            46..56 => {
                machine.try_step(Log::Journal).expect("the disk has no fault");
                line.turn(&machine, usize::MAX, &mut tally);
            }
            56..61 => {
                let millis = dice.pick(&[0, 150, 2000, 400_000]);
                machine.try_round(millis).expect("the disk has no fault");
            }
            61 if line.connection.phase() == Phase::Open => {
                line.connection.heart_beat(&mut line.output);
            }
            62 => line.close(&machine, dice.pick(&[Condition::TimedOut, Condition::TakenOver])),
            _ => slot.take().into_iter().for_each(Line::vanish),
        }
    }
    lines.into_iter().flatten().for_each(|line| line.finish(&mut machine, &mut tally));
    audit(machine, tally);
}

fn audit(mut machine: SimulatedBroker, Tally { confirmed, seen, may_consume, .. }: Tally) {
    let mut left = Vec::new();
    let found = |message: &ferrymq_jms::Message| left.extend(number(message.encoded()));
    machine.consume_all(found).expect("the disk has no fault");
    for number in confirmed {
        let copies = left.iter().filter(|left| **left == number).count();
        let may_be_gone = may_consume && seen.contains(&number);
        assert!(copies == 1 || copies == 0 && may_be_gone, "message {number} has {copies} copies");
    }
    assert_eq!(machine.router.memory().held(), 0, "memory is held, and no message is left");
}
