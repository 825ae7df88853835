//! One stream type for every transport, so that the connection driver is compiled only once.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut};
use ferrymq_jms::Output;
use ferrymq_system::Spill;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;
use tokio_util::either::Either;

use super::output_spill::OutputSpill;
use super::websocket::WebSocket;

/// TCP keep-alive detects a vanished peer that uses no heart-beats, without closing idle
/// connections.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// How much spilled output is in memory at a time.
const SPILL_CHUNK_SIZE: usize = 64 << 10;

/// About how much memory a TLS session takes, and how much more when its peer is not reading.
const TLS_STATE_SIZE: usize = 8 << 10;
const TLS_SEND_BUFFER_SIZE: usize = 64 << 10;

type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// A connection's protocol bytes, above any TLS and WebSocket layers.
pub struct Stream {
    socket: Socket,
    websocket: Option<Box<WebSocket>>,
    /// Spilled output, which is already framed for WebSocket but not yet encrypted.
    spilled: Option<Box<OutputSpill>>,
    /// How many bytes a layer has taken from an [`Output`] and not yet written to the socket.
    staged: usize,
}

/// Sets `TCP_NODELAY` and TCP keep-alive, which every socket uses.
pub fn set_socket_options(socket: &TcpStream) {
    // These calls fail only on a dead socket, whose first read reports the error.
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE);
}

impl AsRawFd for Stream {
    fn as_raw_fd(&self) -> RawFd {
        match &self.socket {
            Either::Left(plain) => plain.as_raw_fd(),
            Either::Right(tls) => tls.get_ref().0.as_raw_fd(),
        }
    }
}

impl Stream {
    /// Wraps a socket that uses no TLS.
    pub fn plain(socket: TcpStream) -> Self {
        Self { socket: Either::Left(socket), websocket: None, spilled: None, staged: 0 }
    }

    pub(super) fn tls(socket: TlsStream<TcpStream>) -> Self {
        Self { socket: Either::Right(socket.into()), websocket: None, spilled: None, staged: 0 }
    }

    pub(super) fn upgrade(&mut self, websocket: WebSocket) {
        self.websocket = Some(websocket.into());
    }

    /// Discards the TLS and WebSocket layers, and returns the socket.
    pub fn into_socket(self) -> TcpStream {
        match self.socket {
            Either::Left(socket) => socket,
            Either::Right(tls) => match *tls {
                TlsStream::Client(tls) => tls.into_inner().0,
                TlsStream::Server(tls) => tls.into_inner().0,
            },
        }
    }

    /// Creates an output buffer for this stream. For a WebSocket, the buffer records frame
    /// boundaries.
    pub fn new_output(&self) -> Output {
        let mut output = Output::default();
        if self.websocket.is_some() {
            output.track_frame_ends();
        }
        output
    }

    /// Returns whether the stream is encrypted.
    pub fn is_tls(&self) -> bool {
        matches!(self.socket, Either::Right(_))
    }

    /// Returns the transport's name, for logs and the console. `is_tls` says whether the client
    /// uses TLS, which may have ended at a replica that forwards it.
    pub fn name(&self, is_tls: bool) -> &'static str {
        match (is_tls, &self.websocket) {
            (false, None) => "tcp",
            (true, None) => "tls",
            (false, Some(_)) => "ws",
            (true, Some(_)) => "wss",
        }
    }

    /// Writes some of `output`, and returns the number of bytes. It is ready only when all of those
    /// bytes are on the socket, so that no delivery is settled while it waits in a layer's buffer.
    pub fn poll_send(
        &mut self,
        task: &mut Context<'_>,
        output: &mut Output,
    ) -> Poll<io::Result<usize>> {
        if self.staged == 0 && output.has_remaining() {
            self.staged = match &mut self.websocket {
                Some(websocket) => websocket.stage(output),
                None => ready!(poll_write_some(&mut self.socket, task, output))?,
            };
        }
        ready!(Pin::new(&mut *self).poll_flush(task))?;
        Poll::Ready(Ok(std::mem::take(&mut self.staged)))
    }

    /// Moves all of `output` to `spill`, where it waits until the peer has read the earlier bytes.
    /// If the disk fails, only a part is moved. This blocks on the disk.
    pub fn spill(&mut self, output: &mut Output, spill: Spill) -> io::Result<()> {
        let spilled = OutputSpill::begin(&mut self.spilled, spill);
        while output.has_remaining() {
            let (before, mut chunk) = (output.remaining(), Vec::new());
            match &mut self.websocket {
                Some(websocket) => {
                    websocket.stage(output);
                    chunk = websocket.take_frames();
                }
                None => chunk.put((&mut *output).take(SPILL_CHUNK_SIZE)),
            }
            self.staged += before - output.remaining();
            spilled.push(chunk)?;
        }
        output.frames().shrink_to_fit();
        Ok(())
    }

    /// Like [`Self::spill`], for a stream without WebSocket. It adds the number of bytes moved to
    /// `taken`, even if it fails. The next flush writes them.
    pub fn spill_slices(
        &mut self,
        slices: &[IoSlice<'_>],
        spill: Spill,
        taken: &mut usize,
    ) -> io::Result<()> {
        let spilled = OutputSpill::begin(&mut self.spilled, spill);
        slices.iter().flat_map(|slice| slice.chunks(SPILL_CHUNK_SIZE)).try_for_each(|chunk| {
            *taken += chunk.len();
            spilled.push(chunk.into())
        })
    }

    /// Returns the memory that the stream's layers take while they have nothing to write.
    pub fn state_size(&self) -> usize {
        if let Either::Right(_) = self.socket { TLS_STATE_SIZE } else { 0 }
    }

    /// Returns the memory that the layers take for output which the peer has not read.
    pub fn buffered_size(&self) -> usize {
        let is_encrypting = self.staged > 0 && matches!(self.socket, Either::Right(_));
        usize::from(is_encrypting) * TLS_SEND_BUFFER_SIZE
            + self.websocket.as_ref().map_or(0, |websocket| websocket.buffered_size())
            + self.spilled.as_ref().map_or(0, |spilled| spilled.buffered_size())
    }

    /// Returns whether spilled output is still waiting to be written.
    pub fn has_spilled(&self) -> bool {
        self.spilled.is_some()
    }

    /// Returns how many bytes of spilled output the socket has accepted since the last call.
    pub fn take_progress(&mut self) -> usize {
        self.spilled.as_mut().map_or(0, |spilled| spilled.take_progress())
    }

    /// Returns whether [`Self::poll_send`] has work to do even if the output is empty.
    pub fn is_sending(&self) -> bool {
        self.staged > 0 || self.websocket.as_ref().is_some_and(|websocket| websocket.is_sending())
    }

    /// Returns whether the transport has pings, which only WebSocket does.
    pub fn can_ping(&self) -> bool {
        self.websocket.is_some()
    }

    /// Queues a WebSocket ping. A browser answers it even for a suspended tab.
    pub fn ping(&mut self) {
        self.websocket.iter_mut().for_each(|websocket| websocket.ping());
    }

    /// Returns whether the peer has answered a ping since the last call.
    pub fn take_pong(&mut self) -> bool {
        self.websocket.as_mut().is_some_and(|websocket| websocket.take_pong())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name(self.is_tls()))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, websocket, .. } = self.get_mut();
        let Some(websocket) = websocket else { return poll_fill(socket, task, buffer) };
        let start = buffer.filled().len();
        while buffer.filled().len() == start && websocket.is_open()? {
            ready!(poll_fill(socket, task, buffer))?;
            if buffer.filled().len() == start {
                break;
            }
            let payload = websocket.decode(&mut buffer.filled_mut()[start..]);
            buffer.set_filled(start + payload);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        self: Pin<&mut Self>,
        task: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, websocket, .. } = self.get_mut();
        let Some(websocket) = websocket else { return Pin::new(socket).poll_write(task, bytes) };
        ready!(websocket.poll_drain(socket, task))?;
        Poll::Ready(Ok(websocket.stage_bytes(bytes)))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        task: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        match slices.iter().find(|slice| !slice.is_empty()) {
            Some(first) if self.websocket.is_some() => self.poll_write(task, first),
            _ => Pin::new(&mut self.socket).poll_write_vectored(task, slices),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, websocket, spilled, .. } = self.get_mut();
        if let Some(first) = spilled {
            ready!(first.poll_drain(socket, task))?;
            *spilled = None;
        }
        if let Some(websocket) = websocket {
            ready!(websocket.poll_drain(socket, task))?;
        }
        Pin::new(socket).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.websocket.iter_mut().for_each(|websocket| websocket.close());
        ready!(self.as_mut().poll_flush(task))?;
        Pin::new(&mut self.socket).poll_shutdown(task)
    }
}

/// Reads everything that has arrived and fits in `buffer`. One TLS read returns only one record.
fn poll_fill(
    socket: &mut Socket,
    task: &mut Context<'_>,
    buffer: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    let Either::Right(tls) = socket else { return Pin::new(socket).poll_read(task, buffer) };
    let start = buffer.filled().len();
    loop {
        let before = buffer.filled().len();
        match Pin::new(&mut **tls).poll_read(task, buffer) {
            Poll::Ready(Ok(())) if buffer.filled().len() > before && buffer.remaining() > 0 => {}
            // Few clients send TLS's `close_notify`, and the protocols detect a truncated frame.
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => break,
            other if before == start => return other,
            _ => break,
        }
    }
    Poll::Ready(Ok(()))
}

fn poll_write_some(
    socket: &mut Socket,
    task: &mut Context<'_>,
    output: &mut Output,
) -> Poll<io::Result<usize>> {
    let written = match output.chunk() {
        whole if whole.len() == output.remaining() => Pin::new(socket).poll_write(task, whole),
        _ => {
            let mut slices = [IoSlice::new(&[]); 256];
            let count = output.chunks_vectored(&mut slices);
            Pin::new(socket).poll_write_vectored(task, &slices[..count])
        }
    };
    let count = ready!(written)?;
    output.advance(count);
    Poll::Ready(if count == 0 { Err(ErrorKind::WriteZero.into()) } else { Ok(count) })
}
