//! Opens and closes a connection: protocol headers, SASL (section 5.3), and the open and close
//! frames.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{LoginRequest, Output};

use super::event::Event;
use super::shared::Shared;
use crate::codec::frame::{self, AMQP_HEADER, Frame, SASL_HEADER};
use crate::codec::{Close, Encode, Encoded, Error, Open, Performative, Symbols, condition, sasl};

const PLAIN: &str = "PLAIN";
const ANONYMOUS: &str = "ANONYMOUS";
/// The shortest idle time-out that a peer may ask for. With less, we would do little but send
/// heartbeats.
const MIN_IDLE_TIME_OUT_MILLIS: u32 = 20;

/// How the client's end authenticates.
#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    /// No SASL layer.
    None,
    /// SASL ANONYMOUS.
    Anonymous,
    /// SASL PLAIN.
    Plain {
        /// The user's name.
        user: String,
        /// The user's password.
        password: String,
    },
}

/// Omits the credentials.
impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::None => "no SASL",
            Self::Anonymous => ANONYMOUS,
            Self::Plain { .. } => PLAIN,
        })
    }
}

/// What the peer must send next.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Awaiting {
    // States of the server's end.
    /// A SASL or an AMQP protocol header. The value lists the SASL mechanisms to offer.
    EitherHeader(Vec<&'static str>),
    SaslInit,
    SaslResponse,
    LoginResult,
    // States of the client's end.
    SaslHeader(Login),
    SaslMechanisms(Login),
    SaslOutcome,
    // States of either end.
    AmqpHeader,
    Open,
    Frames,
    Nothing,
}

/// The last step of the handshake that this end has sent, which determines how it can close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum LastSent {
    Nothing,
    SaslHeader,
    SaslMechanisms,
    AmqpHeader,
    Open,
    Close,
}

/// Tracks how far each end has got in opening and closing the connection.
#[derive(Debug)]
pub(super) struct Handshake {
    awaiting: Awaiting,
    last_sent: LastSent,
    /// How many more bytes the peer may send before the end of its open frame.
    login_bytes_left: usize,
    peer_idle_time_out: Option<Duration>,
}

impl Handshake {
    fn new(shared: &Shared, awaiting: Awaiting) -> Self {
        let login_bytes_left = shared.config.login_size;
        Self { awaiting, last_sent: LastSent::Nothing, login_bytes_left, peer_idle_time_out: None }
    }

    /// Starts the server's side, which offers these SASL mechanisms.
    pub(super) fn accept(shared: &Shared, mechanisms: &[&'static str]) -> Self {
        Self::new(shared, Awaiting::EitherHeader(mechanisms.into()))
    }

    /// Starts the client's side, and writes its first protocol header.
    pub(super) fn dial(shared: &mut Shared, login: Login, output: &mut Output) -> Self {
        let mut handshake = Self::new(shared, Awaiting::SaslHeader(login.clone()));
        if login == Login::None {
            handshake.start_amqp(shared, output);
        } else {
            output.frames().extend_from_slice(&SASL_HEADER);
            handshake.last_sent = LastSent::SaslHeader;
        }
        handshake
    }

    /// Returns whether the peer's open frame has arrived and input is still being read.
    #[inline(always)]
    pub(super) fn expects_frames(&self) -> bool {
        matches!(self.awaiting, Awaiting::Frames)
    }

    /// Returns whether this end has sent its open frame and has not closed.
    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.last_sent == LastSent::Open
    }

    /// Returns whether this end has closed.
    pub(super) fn is_closed(&self) -> bool {
        self.last_sent == LastSent::Close
    }

    pub(super) fn peer_idle_time_out(&self) -> Option<Duration> {
        self.peer_idle_time_out
    }

    /// Discards all further input.
    pub(super) fn stop_reading(&mut self) {
        self.awaiting = Awaiting::Nothing;
    }

    /// Answers an [`Event::Login`] with a SASL challenge.
    pub(super) fn challenge(&mut self, challenge: &[u8], output: &mut Output) {
        if (&self.awaiting, self.last_sent) == (&Awaiting::LoginResult, LastSent::SaslMechanisms) {
            write_sasl(&sasl::Challenge { challenge }, output);
            self.awaiting = Awaiting::SaslResponse;
        }
    }

    /// Answers an [`Event::Login`] with success. `proof` is the SASL outcome's additional data.
    pub(super) fn admit(&mut self, proof: &[u8], output: &mut Output) {
        match (&self.awaiting, self.last_sent) {
            (Awaiting::LoginResult, LastSent::SaslMechanisms) => {
                let additional_data = (!proof.is_empty()).then_some(proof);
                write_sasl(&sasl::Outcome { code: sasl::OK, additional_data }, output);
                (self.awaiting, self.last_sent) = (Awaiting::AmqpHeader, LastSent::Nothing);
            }
            (Awaiting::LoginResult, _) => self.awaiting = Awaiting::Open,
            _ => {}
        }
    }

    /// Writes our open frame, unless it has been written.
    pub(super) fn open(&mut self, shared: &mut Shared, output: &mut Output) {
        if self.last_sent == LastSent::AmqpHeader {
            shared.writer.frame(0, &shared.config.open, output);
            self.last_sent = LastSent::Open;
        }
    }

    /// Writes a close frame, or whatever reports a failure at the current step of the handshake.
    pub(super) fn close(&mut self, shared: &mut Shared, error: Option<Error>, output: &mut Output) {
        if self.last_sent == LastSent::AmqpHeader {
            // Only a close frame can carry an error, and an open frame must precede it. This
            // property tells the peer that the close follows at once.
            let failed = ("amqp:connection-establishment-failed".into(), Encoded::new(&true));
            shared.config.open.properties.0.push(failed);
            self.open(shared, output);
        }
        match std::mem::replace(&mut self.last_sent, LastSent::Close) {
            LastSent::Open => {
                shared.writer.frame(0, &Close { error: shared.writer.fit_error(error) }, output);
                return;
            }
            LastSent::Close => return,
            LastSent::Nothing => output.frames().extend_from_slice(&AMQP_HEADER),
            LastSent::SaslMechanisms => {
                let code = failure_code(error.as_ref());
                write_sasl(&sasl::Outcome { code, additional_data: None }, output);
            }
            LastSent::SaslHeader | LastSent::AmqpHeader => {}
        }
        self.awaiting = Awaiting::Nothing;
    }

    /// Handles one protocol header or frame of the handshake. Returns whether it consumed one.
    pub(super) fn read(
        &mut self,
        shared: &mut Shared,
        input: &mut BytesMut,
        output: &mut Output,
    ) -> Result<bool, Error> {
        let size = match self.awaiting {
            Awaiting::Nothing => {
                input.clear();
                return Ok(false);
            }
            Awaiting::LoginResult => return Ok(false),
            Awaiting::EitherHeader(_) | Awaiting::SaslHeader(_) | Awaiting::AmqpHeader => {
                let Some(header) = input.first_chunk() else { return Ok(false) };
                self.on_header(shared, *header, output)?;
                header.len()
            }
            _ => {
                let frame = Frame::parse(input, self.login_bytes_left).map_err(|mut error| {
                    let limit = shared.config.login_size;
                    let note = format!(": {limit} bytes may come before login (login_size)");
                    error.description.get_or_insert_default().push_str(&note);
                    error
                })?;
                let Some(frame) = frame else { return Ok(false) };
                match self.awaiting {
                    Awaiting::Open => self.on_first_frame(shared, &frame, output)?,
                    _ => self.on_sasl(shared, &frame, output)?,
                }
                frame.size
            }
        };
        self.login_bytes_left = self.login_bytes_left.saturating_sub(size);
        input.advance(size);
        Ok(true)
    }

    fn on_header(
        &mut self,
        shared: &mut Shared,
        header: [u8; 8],
        output: &mut Output,
    ) -> Result<(), Error> {
        self.awaiting = match (&self.awaiting, header) {
            (Awaiting::EitherHeader(mechanisms), SASL_HEADER) => {
                output.frames().extend_from_slice(&SASL_HEADER);
                let sasl_server_mechanisms: Symbols = mechanisms.iter().copied().collect();
                write_sasl(&sasl::Mechanisms { sasl_server_mechanisms }, output);
                self.last_sent = LastSent::SaslMechanisms;
                Awaiting::SaslInit
            }
            (Awaiting::SaslHeader(login), SASL_HEADER) => Awaiting::SaslMechanisms(login.clone()),
            (Awaiting::EitherHeader(_), AMQP_HEADER) => {
                output.frames().extend_from_slice(&AMQP_HEADER);
                self.last_sent = LastSent::AmqpHeader;
                self.request_authentication(shared, LoginRequest::Anonymous)
            }
            (Awaiting::AmqpHeader, AMQP_HEADER) => {
                if self.last_sent == LastSent::Nothing {
                    output.frames().extend_from_slice(&AMQP_HEADER);
                    self.last_sent = LastSent::AmqpHeader;
                }
                Awaiting::Open
            }
            _ => {
                let description =
                    format!("unexpected protocol header \"{}\"", header.escape_ascii());
                return Err(Error::new(condition::FRAMING_ERROR, description));
            }
        };
        Ok(())
    }

    fn on_sasl(
        &mut self,
        shared: &mut Shared,
        frame: &Frame<'_>,
        output: &mut Output,
    ) -> Result<(), Error> {
        frame.expect_kind(frame::SASL)?;
        match &self.awaiting {
            Awaiting::SaslInit => {
                let (init, _) = frame.decode::<sasl::Init<'_>>()?;
                let (mechanism, response) =
                    (&*init.mechanism, init.initial_response.map(Vec::from));
                self.awaiting = self.request_authentication(
                    shared,
                    LoginRequest::Sasl { mechanism: mechanism.into(), response },
                );
            }
            Awaiting::SaslResponse => {
                let response = frame.decode::<sasl::Response<'_>>()?.0.response;
                self.awaiting =
                    self.request_authentication(shared, LoginRequest::Response(response.into()));
            }
            Awaiting::SaslMechanisms(login) => {
                write_sasl_init(login, &frame.decode()?.0, output)?;
                self.awaiting = Awaiting::SaslOutcome;
            }
            _ => match frame.decode::<sasl::Outcome<'_>>()?.0.code {
                sasl::OK => self.start_amqp(shared, output),
                sasl::SYS_TEMP => {
                    let cause = "the peer cannot accept a login at the moment (SASL code 4)";
                    return Err(Error::new(condition::CONNECTION_FORCED, cause));
                }
                sasl::AUTH => {
                    let cause = "the login failed: the user name or password is wrong or missing";
                    return Err(unauthorized(cause));
                }
                code => {
                    let cause = "the login failed because of an error in the peer";
                    return Err(unauthorized(format!("{cause} (SASL code {code})")));
                }
            },
        }
        Ok(())
    }

    fn request_authentication(&mut self, shared: &mut Shared, request: LoginRequest) -> Awaiting {
        shared.events.push_back(Event::Login(request.into()));
        Awaiting::LoginResult
    }

    fn start_amqp(&mut self, shared: &mut Shared, output: &mut Output) {
        output.frames().extend_from_slice(&AMQP_HEADER);
        (self.awaiting, self.last_sent) = (Awaiting::AmqpHeader, LastSent::AmqpHeader);
        self.open(shared, output);
    }

    fn on_first_frame(
        &mut self,
        shared: &mut Shared,
        frame: &Frame<'_>,
        output: &mut Output,
    ) -> Result<(), Error> {
        frame.expect_kind(frame::AMQP)?;
        if frame.body.is_empty() {
            return Ok(());
        }
        let (Performative::Open(open), _) = frame.decode()? else {
            return Err(Error::illegal_state("the first frame must be an open"));
        };
        check_open(&open)?;
        let idle_time_out = open.idle_time_out.filter(|millis| *millis > 0);
        self.peer_idle_time_out = idle_time_out.map(|millis| Duration::from_millis(millis.into()));
        shared.peer_channel_max = open.channel_max;
        shared.writer.max_frame_size = open.max_frame_size as usize;
        output.set_max_frame_size(shared.writer.max_frame_size);
        self.awaiting = Awaiting::Frames;
        shared.events.push_back(Event::Opened(open));
        Ok(())
    }
}

fn check_open(open: &Open) -> Result<(), Error> {
    let description = if open.max_frame_size < frame::MIN_MAX_SIZE {
        format!("max-frame-size must be at least {}", frame::MIN_MAX_SIZE)
    } else if open.idle_time_out.is_some_and(|ms| (1..MIN_IDLE_TIME_OUT_MILLIS).contains(&ms)) {
        format!("idle-time-out must be at least {MIN_IDLE_TIME_OUT_MILLIS} ms")
    } else {
        return Ok(());
    };
    Err(Error::new(condition::INVALID_FIELD, description))
}

/// Returns the SASL code for a login that ends with `error`. Clients stop reconnecting after any
/// code but `sys-temp`, so `auth` is used only when the same attempt would fail again.
fn failure_code(error: Option<&Error>) -> u8 {
    match error.map(|error| &*error.condition) {
        Some(
            condition::UNAUTHORIZED_ACCESS | condition::DECODE_ERROR | condition::FRAMING_ERROR,
        ) => sasl::AUTH,
        _ => sasl::SYS_TEMP,
    }
}

fn write_sasl_init(login: &Login, offer: &sasl::Mechanisms, out: &mut Output) -> Result<(), Error> {
    let (mechanism, response) = match login {
        Login::Plain { user, password } => (PLAIN, format!("\0{user}\0{password}")),
        Login::None | Login::Anonymous => (ANONYMOUS, String::new()),
    };
    if !offer.sasl_server_mechanisms.contains(mechanism) {
        return Err(unauthorized(format!("the peer does not offer SASL {mechanism}")));
    }
    let initial_response = Some(response.as_bytes());
    write_sasl(&sasl::Init { mechanism: mechanism.into(), initial_response, hostname: None }, out);
    Ok(())
}

fn write_sasl(body: &impl Encode, output: &mut Output) {
    frame::write(frame::SASL, 0, body, 0, output.frames());
}

fn unauthorized(description: impl Into<String>) -> Error {
    Error::new(condition::UNAUTHORIZED_ACCESS, description)
}
