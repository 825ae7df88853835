//! Fuzzes AMQP connections with generated frame sequences. See [scenario] for the invariants.

mod checker;
mod generator;

use bytes::BytesMut;
use ferrymq_amqp::Connection;

use self::checker::FrameChecker;
use self::generator::FrameGenerator;
use crate::choices::Choices;
pub(super) use crate::choices::random_seeds as seeds;
use crate::samples::limits;
use crate::scenario::{self, FuzzClient, MessageTracker};

pub(super) const DICTIONARY: &str = "";

pub(super) fn check(input: &[u8]) {
    scenario::check::<Client>(input);
}

/// Returns sample frames of most kinds.
pub(super) fn sample_frames() -> Vec<Vec<u8>> {
    let (mut generator, checker, mut tracker) =
        <(FrameGenerator, FrameChecker, MessageTracker)>::default();
    let random_seeds = seeds().concat();
    let (choices, mut frames) = (&mut Choices(&random_seeds), Vec::new());
    while frames.len() < 150 {
        generator.write_frame(choices, &checker, &mut tracker, frames.push_mut(Vec::new()));
    }
    frames.retain(|frame| (9..300).contains(&frame.len()));
    frames
}

#[derive(Default)]
struct Client {
    generator: FrameGenerator,
    checker: FrameChecker,
}

impl FuzzClient for Client {
    fn start(
        choices: &mut Choices<'_>,
        wire: &mut Vec<u8>,
    ) -> (Self, Box<dyn ferrymq_jms::Connection>) {
        let mut client = Self::default();
        client.generator.write_handshake(choices, wire);
        (client, Box::new(Connection::new(limits(), "broker", &["ANONYMOUS", "PLAIN"])))
    }

    fn write_frame(
        &mut self,
        choices: &mut Choices<'_>,
        tracker: &mut MessageTracker,
        wire: &mut Vec<u8>,
    ) {
        self.generator.write_frame(choices, &self.checker, tracker, wire);
    }

    fn read_frames(&mut self, wire: &mut BytesMut, tracker: &mut MessageTracker) {
        self.checker.read_frames(wire, self.generator.max_frame_size(), tracker);
        let accepted = self.checker.accepted.drain(..);
        tracker.confirmed.extend(accepted.filter_map(|id| self.generator.retained_message(id)));
    }
}
