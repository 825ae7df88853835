//! A frame-level STOMP test client.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::{Broker, TIMEOUT};

pub(crate) type Headers<'a> = &'a [(&'a str, &'a str)];

/// A frame from the broker. Its headers are not unescaped.
#[derive(Clone, Debug)]
pub(crate) struct Frame {
    pub(crate) command: String,
    pub(crate) headers: Vec<(String, String)>,
    pub(crate) body: Vec<u8>,
}

impl Frame {
    pub(crate) fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub(crate) fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

/// A blocking STOMP client that shares no code with the broker, and escapes nothing.
pub(crate) struct Stomp {
    pub(crate) stream: BufReader<TcpStream>,
    /// Messages that arrived while the client was waiting for a receipt.
    early: VecDeque<Frame>,
}

impl Stomp {
    /// Opens the socket and sends nothing.
    pub(crate) fn dial(broker: &Broker) -> Self {
        Self::over(TcpStream::connect(broker.address).unwrap())
    }

    pub(crate) fn over(stream: TcpStream) -> Self {
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self { stream: BufReader::new(stream), early: VecDeque::new() }
    }

    /// Logs in with STOMP 1.2.
    pub(crate) fn connect(broker: &Broker) -> Self {
        Self::connect_with(broker, &[])
    }

    pub(crate) fn connect_with(broker: &Broker, headers: Headers) -> Self {
        let mut client = Self::dial(broker);
        client.write("CONNECT", &[headers, &[("accept-version", "1.2")]].concat(), "");
        client.expect("CONNECTED");
        client
    }

    /// Connects, and subscribes with `ack:client-individual` unless `headers` say otherwise.
    pub(crate) fn consumer(broker: &Broker, destination: &str, headers: Headers) -> Self {
        let mut client = Self::connect(broker);
        client.subscribe(destination, headers);
        client
    }

    pub(crate) fn encode(command: &str, headers: Headers, body: impl AsRef<[u8]>) -> Vec<u8> {
        let head: String =
            headers.iter().map(|(name, value)| format!("{name}:{value}\n")).collect();
        [format!("{command}\n{head}\n").as_bytes(), body.as_ref(), b"\0"].concat()
    }

    pub(crate) fn write_bytes(&mut self, bytes: impl AsRef<[u8]>) {
        self.stream.get_mut().write_all(bytes.as_ref()).unwrap();
    }

    pub(crate) fn write(&mut self, command: &str, headers: Headers, body: impl AsRef<[u8]>) {
        self.write_bytes(Self::encode(command, headers, body));
    }

    /// Writes a frame, and returns the RECEIPT or ERROR that answers it.
    pub(crate) fn round_trip(
        &mut self,
        command: &str,
        headers: Headers,
        body: impl AsRef<[u8]>,
    ) -> Frame {
        self.write(command, &[headers, &[("receipt", "r")]].concat(), body);
        loop {
            match self.read_from_socket().expect("the broker closed the connection") {
                message if message.command == "MESSAGE" => self.early.push_back(message),
                answer => return answer,
            }
        }
    }

    /// Writes a frame, and waits for its receipt.
    #[track_caller]
    pub(crate) fn request(&mut self, command: &str, headers: Headers, body: impl AsRef<[u8]>) {
        let answer = self.round_trip(command, headers, body);
        assert_eq!(answer.command, "RECEIPT", "{answer:?}");
    }

    #[track_caller]
    pub(crate) fn send(&mut self, destination: &str, headers: Headers, body: impl AsRef<[u8]>) {
        self.request("SEND", &[headers, &[("destination", destination)]].concat(), body);
    }

    #[track_caller]
    pub(crate) fn subscribe(&mut self, destination: &str, headers: Headers) {
        let usual = [("destination", destination), ("id", "0"), ("ack", "client-individual")];
        self.request("SUBSCRIBE", &[headers, &usual].concat(), "");
    }

    #[track_caller]
    pub(crate) fn ack(&mut self, message: &Frame) {
        self.request("ACK", &[("id", message.header("ack").unwrap())], "");
    }

    #[track_caller]
    pub(crate) fn nack(&mut self, message: &Frame) {
        self.request("NACK", &[("id", message.header("ack").unwrap())], "");
    }

    /// Waits until the broker has processed every frame written so far.
    pub(crate) fn sync(&mut self) {
        self.write("BEGIN", &[("transaction", "sync")], "");
        self.request("ABORT", &[("transaction", "sync")], "");
    }

    pub(crate) fn disconnect(mut self) {
        self.request("DISCONNECT", &[], "");
        while self.read().is_some() {}
    }

    /// Returns the next frame, or `None` once the broker has closed the connection.
    pub(crate) fn read(&mut self) -> Option<Frame> {
        self.early.pop_front().or_else(|| self.read_from_socket())
    }

    #[track_caller]
    pub(crate) fn expect(&mut self, command: &str) -> Frame {
        let frame = self.read().expect("the broker closed the connection");
        assert_eq!(frame.command, command, "{frame:?}");
        frame
    }

    #[track_caller]
    pub(crate) fn receive(&mut self) -> Frame {
        self.expect("MESSAGE")
    }

    /// Returns the bodies of the next `count` messages.
    #[track_caller]
    pub(crate) fn texts(&mut self, count: usize) -> Vec<String> {
        (0..count).map(|_| self.receive().text().into()).collect()
    }

    /// Asserts that no frame arrives within 150 ms.
    #[track_caller]
    pub(crate) fn expect_silence(&mut self) {
        assert!(self.early.is_empty(), "{:?}", self.early);
        self.stream.get_ref().set_read_timeout(Some(Duration::from_millis(150))).unwrap();
        while let Ok(bytes) = self.stream.fill_buf() {
            assert_eq!(bytes, b"\n", "unexpected: {:?}", String::from_utf8_lossy(bytes));
            self.stream.consume(1);
        }
        self.stream.get_ref().set_read_timeout(Some(TIMEOUT)).unwrap();
    }

    fn read_from_socket(&mut self) -> Option<Frame> {
        let mut command = self.read_line()?;
        while command.is_empty() {
            command = self.read_line()?;
        }
        let mut frame = Frame { command, headers: Vec::new(), body: Vec::new() };
        while let Some((name, value)) = self.read_line()?.split_once(':') {
            frame.headers.push((name.into(), value.into()));
        }
        frame.body =
            vec![0; frame.header("content-length").map_or(0, |length| length.parse().unwrap())];
        self.stream.read_exact(&mut frame.body).ok()?;
        self.stream.read_until(0, &mut frame.body).ok()?;
        frame.body.pop_if(|last| *last == 0).map(|_| frame)
    }

    fn read_line(&mut self) -> Option<String> {
        let mut line = String::new();
        if let Err(error) = self.stream.read_line(&mut line) {
            assert_eq!(
                error.kind(),
                std::io::ErrorKind::ConnectionReset,
                "expected a frame from the broker: {error}"
            );
        }
        line.pop().filter(|last| *last == '\n').map(|_| line)
    }
}
