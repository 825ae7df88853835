//! The driver of the connection targets. Simulated clients send valid frames in any order to the
//! real router, whose journal completes writes only when the input says so.
//!
//! The invariants are:
//! - A client receives only valid frames.
//! - A connection that is told to close does so.
//! - A message that a queue has confirmed remains exactly once, unless a client has received it and
//!   may have settled it.
//! - No memory is in use once every message is consumed.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{
    Condition, Connection, Context, DetachReason, HeapSpool, LoginRequest, LoginResult, Output,
    Phase,
};
use ferrymq_router::{ClientSession, Log, Principal, SimulatedBroker};
use ferrymq_store::SimulatedDisk;
use ferrymq_system::clock::Now;

use super::choices::Choices;
use super::samples::{now, settings};

/// Addresses of queues that nothing deletes.
pub(super) const QUEUES: [&str; 3] = ["/queue/a", "/queue/b", "/queue/DLQ.a"];

/// A simulated client of one protocol.
pub(super) trait FuzzClient: Sized {
    /// Creates a client and the broker's side of its connection. It usually writes the handshake to
    /// `wire`.
    fn start(choices: &mut Choices<'_>, wire: &mut Vec<u8>) -> (Self, Box<dyn Connection>);

    /// Appends a well-formed frame, which may be invalid in the connection's current state.
    fn write_frame(
        &mut self,
        choices: &mut Choices<'_>,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    );

    /// Consumes and checks each complete frame from the broker.
    fn read_frames(&mut self, wire: &mut BytesMut, tracker: &mut MessageTracker);
}

/// Records what happened to each message. A message carries its number in its body.
#[derive(Default)]
pub(super) struct MessageTracker {
    sent: u32,
    /// Messages that were sent to one of [`QUEUES`] and confirmed, and that only a consumer may
    /// remove.
    pub(super) confirmed: BTreeSet<u32>,
    delivered: BTreeSet<u32>,
    /// Whether any client has sent a frame that could consume a message.
    pub(super) may_consume: bool,
}

impl MessageTracker {
    /// Returns the number and the body of a new message.
    pub(super) fn next_body(&mut self, choices: &mut Choices<'_>) -> (u32, String) {
        self.sent += 1;
        let padding = " ".repeat(if choices.one_in(4) {
            choices.pick(&[700, 700, 2200, 2200, 3100])
        } else {
            0
        });
        (self.sent, format!("<<{}>>{padding}", self.sent))
    }

    pub(super) fn record_delivery(&mut self, message: &[u8]) {
        self.delivered.extend(number(message));
    }
}

fn number(message: &[u8]) -> Option<u32> {
    let start = memchr::memmem::rfind(message, b"<<")? + 2;
    let digits = message[start..].split(|byte| *byte == b'>').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Both ends of one connection, driven in the same order as the server's connection loop.
struct SimulatedConnection<S> {
    fuzz_client: S,
    connection: Box<dyn Connection>,
    client: ClientSession,
    /// Bytes that the client has written and the broker has not yet read.
    unread: Vec<u8>,
    input: BytesMut,
    output: Output,
    received: BytesMut,
    has_ended: bool,
}

impl<S: FuzzClient> SimulatedConnection<S> {
    fn open(simulation: &SimulatedBroker, choices: &mut Choices<'_>) -> Self {
        let mut unread = Vec::new();
        let (fuzz_client, connection) = S::start(choices, &mut unread);
        let client =
            ClientSession::new(Arc::clone(&simulation.router), Principal::Broker, simulation.now);
        let (input, output, received, has_ended) = Default::default();
        Self { fuzz_client, connection, client, unread, input, output, received, has_ended }
    }

    fn with_context(
        &mut self,
        simulation: &SimulatedBroker,
        action: impl FnOnce(&mut dyn Connection, &mut Context<'_>),
    ) {
        let Self { connection, client: broker, output, .. } = self;
        let context =
            &mut Context { now: simulation.now.wall, broker, output, spool: &mut HeapSpool };
        action(&mut **connection, context);
    }

    fn accepts_input(&self) -> bool {
        matches!(self.connection.phase(), Phase::Greeting | Phase::Open)
    }

    /// Runs one turn of the connection, which moves at most `size` bytes in each direction.
    fn turn(&mut self, simulation: &SimulatedBroker, size: usize, tracker: &mut MessageTracker) {
        self.client.begin_turn(simulation.now);
        if self.accepts_input() && !self.client.is_congested() {
            self.read(simulation, size);
        }
        self.client.flush();
        let room = if self.accepts_input() { 4096usize } else { 0 };
        let mut events = Vec::new();
        self.client.collect(room.saturating_sub(self.output.remaining()), &mut events);
        self.with_context(simulation, |connection, context| {
            connection.handle_events(context, events.drain(..))
        });
        self.client.flush();
        if let Phase::Closed(reason) = self.connection.phase()
            && !std::mem::replace(&mut self.has_ended, true)
        {
            self.client.close(reason.detach_reason(), true);
        }
        self.received
            .extend_from_slice(&self.output.copy_to_bytes(size.min(self.output.remaining())));
        while let Some((consumer, tags)) = self.output.pop_written() {
            self.client.settle_written(consumer, tags);
        }
        self.client.flush();
        self.fuzz_client.read_frames(&mut self.received, tracker);
    }

    fn read(&mut self, simulation: &SimulatedBroker, size: usize) {
        let mut input = std::mem::take(&mut self.input);
        input.extend(self.unread.drain(..size.min(self.unread.len())));
        self.client.begin_turn(simulation.now);
        self.with_context(simulation, |connection, context| {
            connection.handle_input(context, &mut input);
            while let Some(attempt) = connection.poll_login() {
                connection.handle_login_result(context, authenticate(&attempt));
                connection.handle_input(context, &mut input);
            }
        });
        self.input = input;
    }

    fn close(&mut self, simulation: &SimulatedBroker, condition: Condition) {
        self.with_context(simulation, |connection, context| {
            connection.close(context, condition.because("it is time"))
        });
        self.client.flush();
    }

    fn drop_socket(mut self) {
        self.client.admit_pending_sends();
        self.client.close(DetachReason::Lost, false);
    }

    fn finish(mut self, simulation: &mut SimulatedBroker, tracker: &mut MessageTracker) {
        self.turn(simulation, usize::MAX, tracker);
        self.close(simulation, Condition::ShuttingDown);
        for round in 0.. {
            if self.has_ended && self.client.has_answered_all() && !self.output.has_remaining() {
                break;
            }
            assert!(
                round < 2000,
                "the connection should have closed, but is {:?}",
                self.connection.phase()
            );
            self.client.admit_pending_sends();
            simulation.try_round(0).expect("the disk has no fault");
            self.turn(simulation, usize::MAX, tracker);
        }
        assert!(
            self.received.trim_ascii().is_empty(),
            "the last frame is incomplete: {:?}",
            self.received
        );
        self.drop_socket();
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

pub(super) fn check<S: FuzzClient>(input: &[u8]) {
    let (choices, mut tracker) = (&mut Choices(input), MessageTracker::default());
    let settings = settings(choices.pick(&[1 << 20, 1 << 20, 16 << 10]));
    let mut simulation =
        SimulatedBroker::boot(&SimulatedDisk::new(0), settings, Now::simulated(now()))
            .expect("a broker can start on an empty disk");
    let mut connections: [Option<SimulatedConnection<S>>; 2] = [None, None];
    while !choices.is_exhausted() {
        let step = choices.below(256);
        let slot = &mut connections[usize::from(step % 4 == 3)];
        if let Some(connection) =
            slot.take_if(|connection| connection.has_ended && !connection.output.has_remaining())
        {
            connection.drop_socket();
        }
        let connection =
            slot.get_or_insert_with(|| SimulatedConnection::open(&simulation, choices));
        match step / 4 {
            0..32 => {
                connection.fuzz_client.write_frame(choices, &mut tracker, &mut connection.unread);
                connection.turn(&simulation, usize::MAX, &mut tracker);
            }
            32..42 => {
                connection.fuzz_client.write_frame(choices, &mut tracker, &mut connection.unread)
            }
            42..46 => connection.turn(&simulation, choices.below(256), &mut tracker),
            46..56 => {
                simulation.try_step(Log::Journal).expect("the disk has no fault");
                connection.turn(&simulation, usize::MAX, &mut tracker);
            }
            56..61 => {
                let millis = choices.pick(&[0, 150, 2000, 400_000]);
                simulation.try_round(millis).expect("the disk has no fault");
            }
            61 if connection.connection.phase() == Phase::Open => {
                connection.connection.heart_beat(&mut connection.output);
            }
            62 => connection
                .close(&simulation, choices.pick(&[Condition::TimedOut, Condition::TakenOver])),
            _ => slot.take().into_iter().for_each(SimulatedConnection::drop_socket),
        }
    }
    connections
        .into_iter()
        .flatten()
        .for_each(|connection| connection.finish(&mut simulation, &mut tracker));
    assert_no_loss_or_leak(simulation, tracker);
}

fn assert_no_loss_or_leak(
    mut simulation: SimulatedBroker,
    MessageTracker { confirmed, delivered, may_consume, .. }: MessageTracker,
) {
    let mut left = Vec::new();
    let found = |message: &ferrymq_jms::Message| left.extend(number(message.encoded()));
    simulation.consume_all(found).expect("the disk has no fault");
    for number in confirmed {
        let copies = left.iter().filter(|left| **left == number).count();
        let may_be_gone = may_consume && delivered.contains(&number);
        assert!(copies == 1 || copies == 0 && may_be_gone, "message {number} has {copies} copies");
    }
    assert_eq!(
        simulation.router.memory().used(),
        0,
        "no memory should be in use once all messages are consumed"
    );
}
