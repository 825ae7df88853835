use std::io::Write;
use std::net::SocketAddr;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

use crate::common::{Broker, assert_no_panic, ferrymq};

/// How a command ended.
#[derive(Debug)]
pub(crate) struct Ran(pub(crate) Output);

/// A command for the broker at these ports, with pipes and none of the developer's settings.
pub(crate) fn command_at(amqp: SocketAddr, http: SocketAddr, arguments: &[&str]) -> Command {
    let mut command = ferrymq();
    command.args(arguments).env_clear();
    command
        .env("FERRYMQ_URL", format!("amqp://{amqp}"))
        .env("FERRYMQ_API", format!("http://{http}"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

pub(crate) fn run(command: &mut Command, input: impl AsRef<[u8]>) -> Ran {
    let mut child = command.spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref());
    std::thread::scope(|scope| {
        // A command that fails may not read it all.
        scope.spawn(move || stdin.write_all(input));
        let ran = Ran(child.wait_with_output().unwrap());
        assert_no_panic(&ran.complaint());
        ran
    })
}

impl Broker {
    pub(crate) fn client(&self, arguments: &[&str]) -> Command {
        command_at(self.address, self.http, arguments)
    }

    pub(crate) fn run(&self, arguments: &[&str]) -> Ran {
        self.pipe(arguments, "")
    }

    pub(crate) fn pipe(&self, arguments: &[&str], input: impl AsRef<[u8]>) -> Ran {
        run(&mut self.client(arguments), input)
    }

    /// One figure of a queue.
    pub(crate) fn of_queue(&self, queue: &str, pointer: &str) -> u64 {
        let queues = self.run(&["queues", "--json"]).json();
        let queue = queues.iter().find(|it| it["name"] == queue);
        queue.map_or(0, |queue| queue.pointer(pointer).unwrap().as_u64().unwrap())
    }
}

impl Ran {
    #[track_caller]
    pub(crate) fn bytes(self) -> Vec<u8> {
        assert!(self.0.status.success(), "{}: {}", self.0.status, self.complaint());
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

    /// Asserts how it failed.
    #[track_caller]
    pub(crate) fn fails(self, code: i32, words: &str) -> Self {
        assert!(self.0.status.code() == Some(code) && self.complaint().contains(words), "{self:?}");
        self
    }

    pub(crate) fn complaint(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into()
    }
}
