//! A [conversation] in AMQP.

mod listener;
mod talker;

use bytes::BytesMut;
use ferrymq_amqp::Connection;

use self::listener::Listener;
use self::talker::Talker;
use crate::conversation::{self, Speaker, Tally};
use crate::dice::Dice;
pub(super) use crate::dice::throws as seeds;
use crate::samples::limits;

pub(super) const WORDS: &str = "";

pub(super) fn check(input: &[u8]) {
    conversation::check::<Client>(input);
}

/// Frames of most kinds.
pub(super) fn sample_frames() -> Vec<Vec<u8>> {
    let (mut talker, listener, mut tally) = <(Talker, Listener, Tally)>::default();
    let throws = seeds().concat();
    let (dice, mut frames) = (&mut Dice(&throws), Vec::new());
    while frames.len() < 150 {
        talker.say(dice, &listener, &mut tally, frames.push_mut(Vec::new()));
    }
    frames.retain(|frame| (9..300).contains(&frame.len()));
    frames
}

#[derive(Default)]
struct Client {
    talker: Talker,
    listener: Listener,
}

impl Speaker for Client {
    fn arrive(dice: &mut Dice<'_>, wire: &mut Vec<u8>) -> (Self, Box<dyn ferrymq_jms::Connection>) {
        let mut client = Self::default();
        client.talker.greet(dice, wire);
        (client, Box::new(Connection::new(limits(), "broker", &["ANONYMOUS", "PLAIN"])))
    }

    fn say(&mut self, dice: &mut Dice<'_>, tally: &mut Tally, wire: &mut Vec<u8>) {
        self.talker.say(dice, &self.listener, tally, wire);
    }

    fn hear(&mut self, wire: &mut BytesMut, tally: &mut Tally) {
        self.listener.hear(wire, self.talker.max_frame_size(), tally);
        let accepted = self.listener.accepted.drain(..);
        tally.confirmed.extend(accepted.filter_map(|id| self.talker.safe_message(id)));
    }
}
