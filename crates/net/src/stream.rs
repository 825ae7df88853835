//! One type for every transport, so that the loop above it is compiled once.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut};
use ferrymq_jms::Output;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio_rustls::TlsStream;
use tokio_util::either::Either;

use super::detour::OutputSpill;
use super::websocket::WebSocket;
use ferrymq_system::Spill;

/// Finds peers that vanished without heart-beats to show it, and drops none that is only idle.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(60));

/// How much of a detour is in memory at a time.
const PIECE_SIZE: usize = 256 << 10;

type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

/// The bytes of a protocol, with any TLS and WebSocket taken off.
pub struct Stream {
    socket: Socket,
    websocket: Option<Box<WebSocket>>,
    /// Between the two, while there is something in it.
    detour: Option<Box<OutputSpill>>,
    /// How much a layer has taken from an [`Output`] that is not yet on the socket.
    staged: usize,
}

/// Sets the options that every socket has.
pub fn tune(socket: &TcpStream) {
    // These fail only on a socket that is already dead, as its first read will show.
    let _ = socket.set_nodelay(true);
    let _ = SockRef::from(socket).set_tcp_keepalive(&KEEPALIVE);
}

impl Stream {
    pub fn plain(socket: TcpStream) -> Self {
        Self { socket: Either::Left(socket), websocket: None, detour: None, staged: 0 }
    }

    pub(super) fn secure(socket: TlsStream<TcpStream>) -> Self {
        Self { socket: Either::Right(socket.into()), websocket: None, detour: None, staged: 0 }
    }

    pub(super) fn upgrade(&mut self, websocket: WebSocket) {
        self.websocket = Some(websocket.into());
    }

    /// The socket beneath every layer.
    pub fn into_socket(self) -> TcpStream {
        match self.socket {
            Either::Left(socket) => socket,
            Either::Right(tls) => match *tls {
                TlsStream::Client(tls) => tls.into_inner().0,
                TlsStream::Server(tls) => tls.into_inner().0,
            },
        }
    }

    /// An output that suits it.
    pub fn new_output(&self) -> Output {
        let mut output = Output::default();
        if self.websocket.is_some() {
            output.keep_frame_ends();
        }
        output
    }

    /// The transport, for people.
    pub fn name(&self) -> &'static str {
        match (&self.socket, &self.websocket) {
            (Either::Left(_), None) => "tcp",
            (Either::Right(_), None) => "tls",
            (Either::Left(_), Some(_)) => "ws",
            (Either::Right(_), Some(_)) => "wss",
        }
    }

    /// Writes some of `output`, and says how much. It is ready only when all that it has taken is
    /// on the socket, so that no delivery is settled while it waits in a layer's buffer.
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

    /// Takes all of `output`, and keeps it in `spill` until the peer has read what came before. If
    /// the disk fails, it takes only a part. Blocks.
    pub fn spill(&mut self, output: &mut Output, spill: Spill) -> io::Result<()> {
        let detour = OutputSpill::begin(&mut self.detour, spill);
        while output.has_remaining() {
            let (before, mut piece) = (output.remaining(), Vec::new());
            match &mut self.websocket {
                Some(websocket) => {
                    websocket.stage(output);
                    piece = websocket.take_frames();
                }
                None => piece.put((&mut *output).take(PIECE_SIZE)),
            }
            self.staged += before - output.remaining();
            detour.push(piece)?;
        }
        output.frames().shrink_to_fit();
        Ok(())
    }

    /// The same without WebSocket, adding to `taken` as it goes. The next flush writes them.
    pub fn spill_slices(
        &mut self,
        slices: &[IoSlice<'_>],
        spill: Spill,
        taken: &mut usize,
    ) -> io::Result<()> {
        let detour = OutputSpill::begin(&mut self.detour, spill);
        slices.iter().flat_map(|slice| slice.chunks(PIECE_SIZE)).try_for_each(|piece| {
            *taken += piece.len();
            detour.push(piece.into())
        })
    }

    /// Whether some of what was set aside is still to be written.
    pub fn has_spilled(&self) -> bool {
        self.detour.is_some()
    }

    /// Whether the peer has taken any of that since the last call.
    pub fn take_progress(&mut self) -> bool {
        self.detour.as_mut().is_some_and(|detour| detour.take_progress())
    }

    /// Whether [`Self::poll_send`] has work even with an empty output.
    pub fn is_sending(&self) -> bool {
        self.staged > 0 || self.websocket.as_ref().is_some_and(|it| it.is_sending())
    }

    pub fn can_ping(&self) -> bool {
        self.websocket.is_some()
    }

    /// Asks for a sign of life. A browser answers even for a tab that sleeps.
    pub fn ping(&mut self) {
        self.websocket.iter_mut().for_each(|websocket| websocket.ping());
    }

    /// Whether the peer has answered a ping since the last call.
    pub fn take_pong(&mut self) -> bool {
        self.websocket.as_mut().is_some_and(|websocket| websocket.take_pong())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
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
            let payload = websocket.unwrap(&mut buffer.filled_mut()[start..]);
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
        let Self { socket, websocket, detour, .. } = self.get_mut();
        if let Some(first) = detour {
            ready!(first.poll_drain(socket, task))?;
            *detour = None;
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

/// Reads all that has arrived, as far as it fits. TLS alone would give one record at a time.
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
            // Few clients end TLS before they close, and the protocols know a cut frame.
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
