//! Helpers that run the client commands and check their output.

use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

use crate::common::{Broker, assert_no_panic, ferrymq};

/// The exit status and output of a finished command.
#[derive(Debug)]
pub(crate) struct CommandOutput(pub(crate) Output);

/// Builds a command for the broker at these addresses, with piped streams and a clean environment.
pub(crate) fn command_at(amqp: SocketAddr, http: SocketAddr, arguments: &[&str]) -> Command {
    let mut command = ferrymq();
    command.args(arguments).env_clear();
    command
        .env("FERRYMQ_URL", format!("amqp://{amqp}"))
        .env("FERRYMQ_API", format!("http://{http}"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn run(command: &mut Command, input: impl AsRef<[u8]>) -> CommandOutput {
    let mut child = command.spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref());
    std::thread::scope(|scope| {
        // The write may fail, because a failing command may exit before it reads all its input.
        scope.spawn(move || stdin.write_all(input));
        let output = CommandOutput(child.wait_with_output().unwrap());
        assert_no_panic(&output.stderr());
        output
    })
}

impl Broker {
    pub(crate) fn client(&self, arguments: &[&str]) -> Command {
        command_at(self.address, self.http, arguments)
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> CommandOutput {
        self.pipe(arguments, "")
    }

    pub(crate) fn pipe(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> CommandOutput {
        run(&mut self.client(arguments), input)
    }

    /// Returns the number at the JSON `pointer` in a queue's statistics, or 0 if there is no such
    /// queue.
    pub(crate) fn queue_statistic(&self, queue: &str, pointer: &str) -> u64 {
        let queues = self.run(&["queues", "--json"]).json();
        let queue = queues.iter().find(|entry| entry["name"] == queue);
        queue.map_or(0, |queue| queue.pointer(pointer).unwrap().as_u64().unwrap())
    }
}

impl CommandOutput {
    #[track_caller]
    pub(crate) fn bytes(self) -> Vec<u8> {
        assert!(self.0.status.success(), "{}: {}", self.0.status, self.stderr());
        self.0.stdout
    }

    #[track_caller]
    pub(crate) fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub(crate) fn json(self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts that the command exited with `code`, and that its standard error contains `words`.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, words: &str) -> Self {
        assert!(self.0.status.code() == Some(code) && self.stderr().contains(words), "{self:?}");
        self
    }

    pub(crate) fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into()
    }
}
