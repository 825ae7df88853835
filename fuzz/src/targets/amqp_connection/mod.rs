//! Fuzzes AMQP connections with generated frame sequences. See [conversation] for the invariants.

mod checker;
mod generator;

use bytes::BytesMut;
use ferrymq_amqp::Connection;

use self::checker::FrameChecker;
use self::generator::FrameGenerator;
use crate::conversation::{self, Speaker, Tally};
use crate::dice::Dice;
pub(super) use crate::dice::throws as seeds;
use crate::samples::limits;

pub(super) const WORDS: &str = "";

pub(super) fn check(input: &[u8]) {
    conversation::check::<Client>(input);
}

/// Returns sample frames of most kinds.
pub(super) fn sample_frames() -> Vec<Vec<u8>> {
    let (mut generator, checker, mut tally) = <(FrameGenerator, FrameChecker, Tally)>::default();
    let throws = seeds().concat();
    let (dice, mut frames) = (&mut Dice(&throws), Vec::new());
    while frames.len() < 150 {
        generator.say(dice, &checker, &mut tally, frames.push_mut(Vec::new()));
    }
    frames.retain(|frame| (9..300).contains(&frame.len()));
    frames
}

#[derive(Default)]
struct Client {
    generator: FrameGenerator,
    checker: FrameChecker,
}

impl Speaker for Client {
    fn arrive(dice: &mut Dice<'_>, wire: &mut Vec<u8>) -> (Self, Box<dyn ferrymq_jms::Connection>) {
        let mut client = Self::default();
        client.generator.write_handshake(dice, wire);
        (client, Box::new(Connection::new(limits(), "broker", &["ANONYMOUS", "PLAIN"])))
    }

    fn say(&mut self, dice: &mut Dice<'_>, tally: &mut Tally, wire: &mut Vec<u8>) {
        self.generator.say(dice, &self.checker, tally, wire);
    }

    fn hear(&mut self, wire: &mut BytesMut, tally: &mut Tally) {
        self.checker.hear(wire, self.generator.max_frame_size(), tally);
        let accepted = self.checker.accepted.drain(..);
        tally.confirmed.extend(accepted.filter_map(|id| self.generator.retained_message(id)));
    }
}
