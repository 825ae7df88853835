//! A mock STOMP server whose answers the test chooses. It negotiates no heart-beats.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::common::*;

pub(crate) enum Answer {
    Accept,
    /// Sends an `ERROR` whose text matches that of no known broker.
    Refuse,
    HangUp,
}

pub(crate) struct MockTarget {
    pub(crate) address: SocketAddr,
    accepted: Arc<Mutex<Vec<String>>>,
}

impl MockTarget {
    /// Starts the server, which calls `answer` with the body of each `SEND`.
    pub(crate) fn start(mut answer: impl FnMut(&str) -> Answer + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let target = Self { address: listener.local_addr().unwrap(), accepted: Arc::default() };
        let accepted = Arc::clone(&target.accepted);
        thread::spawn(move || {
            for socket in listener.incoming() {
                serve(Stomp::over(socket.unwrap()), &mut answer, &accepted);
            }
        });
        target
    }

    pub(crate) fn accepted(&self) -> Vec<String> {
        self.accepted.lock().unwrap().clone()
    }
}

fn serve(
    mut bridge: Stomp,
    answer: &mut impl FnMut(&str) -> Answer,
    accepted: &Mutex<Vec<String>>,
) {
    while let Some(frame) = bridge.read() {
        let receipt = [("receipt-id", frame.header("receipt").unwrap_or_default())];
        let mut write = |command, headers: Headers| {
            // The write may fail because the bridge has disconnected.
            let _ = bridge.stream.get_mut().write_all(&Stomp::encode(command, headers, ""));
        };
        match frame.command.as_str() {
            "CONNECT" => write("CONNECTED", &[("version", "1.2")]),
            "SEND" => match answer(frame.text()) {
                Answer::Accept => {
                    accepted.lock().unwrap().push(frame.text().into());
                    write("RECEIPT", &receipt);
                }
                Answer::Refuse => {
                    write("ERROR", &[receipt[0], ("message", "E4711")]);
                    // Closing with unread input resets the socket, which could discard the answers.
                    while bridge.read().is_some() {}
                    return;
                }
                Answer::HangUp => return,
            },
            _ if frame.header("receipt").is_some() => write("RECEIPT", &receipt),
            _ => {}
        }
    }
}
