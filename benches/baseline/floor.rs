//! The floor of the rows that wait: the smallest STOMP server that `ferrymq perf` can run against.
//!
//! One thread makes only the system calls that no broker can avoid. In each round it reads every
//! socket that is ready and writes the deliveries. It then writes and syncs the persistent sends
//! together, and writes their receipts. It checks nothing, and never reads its file back.

use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use clap::Parser;
use memchr::{memchr, memmem};
use memmap2::MmapMut;
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};

const LISTENER: Token = Token(usize::MAX);
const READ_SIZE: usize = 256 << 10;
const BLOCK: usize = 4096;
/// The file is filled once and then overwritten, so that a sync has no metadata to write.
const FILE_SIZE: usize = 64 << 20;

/// Serves the load generator with the least work that a broker could do.
#[derive(Parser)]
struct Options {
    /// The address to listen on.
    listen: SocketAddr,
    /// The file that persistent messages are written to.
    file: PathBuf,
}

struct Client {
    socket: TcpStream,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The receipts that wait for the next sync.
    receipts: Vec<u8>,
    /// The name of the queue that the client consumes from.
    source: Vec<u8>,
}

/// A queue with one consumer at most. Its messages are numbered in the order of delivery.
#[derive(Default)]
struct Queue {
    /// The waiting `SEND` frames, without their command.
    messages: VecDeque<Vec<u8>>,
    consumer: Option<Token>,
    prefetch: u64,
    delivered: u64,
    acknowledged: u64,
}

struct Journal {
    file: File,
    /// Direct I/O needs memory that starts at a page boundary.
    batch: MmapMut,
    batch_size: usize,
    offset: usize,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let mut journal = Journal::create(&options.file)?;
    let (mut poll, mut listener) = (Poll::new()?, TcpListener::bind(options.listen)?);
    poll.registry().register(&mut listener, LISTENER, Interest::READABLE)?;
    let (mut clients, mut queues) = (HashMap::<Token, Client>::new(), HashMap::new());
    let (mut events, mut buffer) = (Events::with_capacity(1024), vec![0; READ_SIZE]);
    let mut tokens = (0..).map(Token);
    loop {
        poll.poll(&mut events, None)?;
        for event in &events {
            if let Some(client) = clients.get_mut(&event.token()) {
                client.read(&mut buffer);
                client.handle_frames(event.token(), &mut queues, &mut journal);
                if event.is_read_closed() {
                    clients.remove(&event.token());
                }
                continue;
            }
            for ((mut socket, _), token) in
                std::iter::from_fn(|| listener.accept().ok()).zip(&mut tokens)
            {
                socket.set_nodelay(true)?;
                poll.registry().register(
                    &mut socket,
                    token,
                    Interest::READABLE | Interest::WRITABLE,
                )?;
                let (input, output, receipts, source) = Default::default();
                clients.insert(token, Client { socket, input, output, receipts, source });
            }
        }
        for queue in queues.values_mut() {
            if let Some(consumer) = queue.consumer.and_then(|token| clients.get_mut(&token)) {
                queue.deliver(&mut consumer.output)?;
                consumer.write();
            }
        }
        journal.sync()?;
        for client in clients.values_mut() {
            client.output.append(&mut client.receipts);
            client.write();
        }
    }
}

impl Client {
    /// Reads what has arrived. A short read has emptied the socket, so no further call is made.
    fn read(&mut self, buffer: &mut [u8]) {
        while let Ok(size) = self.socket.read(buffer) {
            self.input.extend_from_slice(&buffer[..size]);
            if size < buffer.len() {
                break;
            }
        }
    }

    fn write(&mut self) {
        while !self.output.is_empty() {
            match self.socket.write(&self.output) {
                Ok(size) => drop(self.output.drain(..size)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(_) => self.output.clear(),
            }
        }
    }

    fn handle_frames(
        &mut self,
        token: Token,
        queues: &mut HashMap<Vec<u8>, Queue>,
        journal: &mut Journal,
    ) {
        let mut rest = &self.input[..];
        while let Some((head, frame, after)) = split_frame(rest.trim_ascii_start()) {
            let destination = || header(head, b"destination:").unwrap_or_default().to_vec();
            if let Some(message) = frame.strip_prefix(b"SEND") {
                if header(head, b"persistent:") == Some(b"true") {
                    journal.add(message);
                }
                queues.entry(destination()).or_default().messages.push_back(message.to_vec());
            } else if head.starts_with(b"ACK") {
                if let Some((queue, id)) = queues.get_mut(&self.source).zip(number(head, b"id:")) {
                    queue.acknowledged = id;
                }
            } else if head.starts_with(b"SUBSCRIBE") {
                let prefetch = number(head, b"prefetch-count:").unwrap_or(u64::MAX);
                self.source = destination();
                let queue = queues.entry(destination()).or_default();
                (queue.consumer, queue.prefetch, queue.acknowledged) =
                    (Some(token), prefetch, queue.delivered);
            } else if head.starts_with(b"CONNECT") {
                self.output.extend_from_slice(b"CONNECTED\nversion:1.2\n\n\0");
            }
            if let Some(id) = header(head, b"receipt:") {
                self.receipts
                    .extend([b"RECEIPT\nreceipt-id:", id, b"\n\n\0"].into_iter().flatten());
            }
            rest = after;
        }
        self.input.drain(..self.input.len() - rest.len());
    }
}

impl Queue {
    fn deliver(&mut self, output: &mut Vec<u8>) -> io::Result<()> {
        while self.delivered - self.acknowledged < self.prefetch
            && let Some(message) = self.messages.pop_front()
        {
            self.delivered += 1;
            write!(output, "MESSAGE\nack:{}", self.delivered)?;
            output.extend_from_slice(&message);
        }
        Ok(())
    }
}

impl Journal {
    fn create(path: &Path) -> io::Result<Self> {
        let (file, mut batch) = (File::create(path)?, MmapMut::map_anon(FILE_SIZE)?);
        batch.fill(1);
        // A file system without direct I/O refuses the flag, and the page cache is then used.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT);
        file.write_all_at(&batch, 0)?;
        file.sync_all()?;
        Ok(Self { file, batch, batch_size: 0, offset: 0 })
    }

    fn add(&mut self, message: &[u8]) {
        self.batch[self.batch_size..][..message.len()].copy_from_slice(message);
        self.batch_size += message.len();
    }

    fn sync(&mut self) -> io::Result<()> {
        let size = std::mem::take(&mut self.batch_size).next_multiple_of(BLOCK);
        if size > 0 {
            let start = if self.offset + size > FILE_SIZE { 0 } else { self.offset };
            self.file.write_all_at(&self.batch[..size], start as u64)?;
            self.file.sync_data()?;
            self.offset = start + size;
        }
        Ok(())
    }
}

/// Returns the head of the first frame, the whole frame and the bytes after it, if it is complete.
fn split_frame(input: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let head = &input[..memmem::find(input, b"\n\n")? + 2];
    let declared = number(head, b"content-length:").map(|size| size as usize);
    let body_size = declared.or_else(|| memchr(0, &input[head.len()..]))?;
    let (frame, rest) = input.split_at_checked(head.len() + body_size + 1)?;
    Some((head, frame, rest))
}

fn header<'a>(head: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    head.split(|byte| *byte == b'\n').find_map(|line| line.strip_prefix(name))
}

fn number(head: &[u8], name: &[u8]) -> Option<u64> {
    str::from_utf8(header(head, name)?).ok()?.parse().ok()
}
