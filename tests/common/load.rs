//! Helpers that send many numbered messages and check the order in which they arrive.

use std::io::Write;
use std::thread::{self, JoinHandle};

use super::{Headers, Stomp};

pub(crate) const KIB: usize = 1024;

/// Encodes a `SEND` with the header `n` and a body that repeats that number. The message is not
/// persistent unless `headers` say so.
pub(crate) fn numbered(destination: &str, headers: Headers, n: usize, size: usize) -> Vec<u8> {
    let ours = [("destination", destination), ("persistent", "false"), ("n", &n.to_string())];
    Stomp::encode("SEND", &[headers, &ours].concat(), format!("{n:08}").repeat(size / 8))
}

/// Writes `frames` from a new thread, which ends when all of them are written.
pub(crate) fn flood(
    client: &Stomp,
    frames: impl Iterator<Item = Vec<u8>> + Send + 'static,
) -> JoinHandle<()> {
    let mut socket = client.stream.get_ref().try_clone().unwrap();
    thread::spawn(move || frames.into_iter().for_each(|frame| socket.write_all(&frame).unwrap()))
}

#[track_caller]
pub(crate) fn expect_in_order(consumer: &mut Stomp, numbers: impl IntoIterator<Item = usize>) {
    for n in numbers {
        let message = consumer.receive();
        assert_eq!(message.header("n"), Some(&*n.to_string()));
        assert!(message.text() == format!("{n:08}").repeat(message.body.len() / 8));
    }
}
