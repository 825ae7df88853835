//! The start and the end of a connection: headers, SASL (section 5.3), open and close.

use std::time::Duration;

use bytes::{Buf, BytesMut};
use ferrymq_jms::{LoginRequest, Output};

use super::{Config, Event, Step, Transport, expect_kind, illegal};
use crate::codec::frame::{self, AMQP_HEADER, Frame, SASL_HEADER};
use crate::codec::{Close, Encode, Encoded, Error, Open, Performative, Symbols, condition, sasl};

const PLAIN: &str = "PLAIN";
const ANONYMOUS: &str = "ANONYMOUS";
/// A shorter idle time-out would have us do little but send heart-beats.
const MIN_IDLE_TIME_OUT_MILLIS: u32 = 20;

/// How the dialling side logs in.
#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    /// It skips SASL.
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

/// Shows no password.
impl std::fmt::Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::None => "no SASL",
            Self::Anonymous => ANONYMOUS,
            Self::Plain { .. } => PLAIN,
        })
    }
}

/// What must come next from the peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Awaiting {
    // The accepting side.
    /// With the mechanisms to offer.
    EitherHeader(Vec<&'static str>),
    SaslInit,
    SaslResponse,
    LoginResult,
    // The dialling side.
    SaslHeader(Login),
    SaslMechanisms(Login),
    SaslOutcome,
    // Both.
    AmqpHeader,
    Open,
    Frames,
    Nothing,
}

/// How far our own side has got, which decides how it can say goodbye.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Spoken {
    Nothing,
    SaslRequest,
    SaslOffer,
    AmqpHeader,
    Open,
    Close,
}

impl Transport {
    /// The side that accepted the socket, and offers these SASL mechanisms.
    pub fn accept(config: Config, mechanisms: &[&'static str]) -> Self {
        Self::new(config, Awaiting::EitherHeader(mechanisms.into()))
    }

    /// Answers an [`Event::Login`] with a SASL challenge.
    pub fn challenge(&mut self, challenge: &[u8], output: &mut Output) {
        if (&self.awaiting, self.spoken) == (&Awaiting::LoginResult, Spoken::SaslOffer) {
            write_sasl(&sasl::Challenge { challenge }, output);
            self.awaiting = Awaiting::SaslResponse;
        }
    }

    /// Answers an [`Event::Login`] by letting the peer in, with any last word of the mechanism.
    pub fn admit(&mut self, proof: &[u8], output: &mut Output) {
        match (&self.awaiting, self.spoken) {
            (Awaiting::LoginResult, Spoken::SaslOffer) => {
                let additional_data = (!proof.is_empty()).then_some(proof);
                write_sasl(&sasl::Outcome { code: sasl::OK, additional_data }, output);
                (self.awaiting, self.spoken) = (Awaiting::AmqpHeader, Spoken::Nothing);
            }
            (Awaiting::LoginResult, _) => self.awaiting = Awaiting::Open,
            _ => {}
        }
    }

    /// The side that dialled. It may [begin](Self::begin) sessions after [`Event::Opened`].
    pub fn dial(config: Config, login: Login, output: &mut Output) -> Self {
        let mut transport = Self::new(config, Awaiting::SaslHeader(login.clone()));
        if login == Login::None {
            transport.start_amqp(output);
        } else {
            output.frames().extend_from_slice(&SASL_HEADER);
            transport.spoken = Spoken::SaslRequest;
        }
        transport
    }

    /// What may still be changed, until our open frame is written.
    pub(crate) fn config_mut(&mut self) -> &mut Config {
        &mut self.config
    }

    /// Adds a property to our open frame, if the peer's own has said that it would still fit.
    pub fn offer_property(&mut self, key: &str, value: Encoded) {
        if frame::MIN_MAX_SIZE as usize + key.len() + value.size() <= self.writer.max_frame_size {
            self.config.open.properties.0.push((key.into(), value));
        }
    }

    /// Writes our open frame, unless that is done.
    pub fn open(&mut self, output: &mut Output) {
        if self.spoken == Spoken::AmqpHeader {
            self.writer.frame(0, &self.config.open, output);
            self.spoken = Spoken::Open;
        }
    }

    /// Writes the last that we have to say, as well as the stage of the handshake allows.
    pub fn close(&mut self, error: Option<Error>, output: &mut Output) {
        if self.spoken == Spoken::AmqpHeader {
            // Only an open connection can carry an error. This says that one is about to follow.
            let failed = ("amqp:connection-establishment-failed".into(), Encoded::new(&true));
            self.config.open.properties.0.push(failed);
            self.open(output);
        }
        match std::mem::replace(&mut self.spoken, Spoken::Close) {
            Spoken::Open => {
                self.writer.frame(0, &Close { error: self.writer.fitted(error) }, output);
                self.sessions.clear();
                return;
            }
            Spoken::Close => return,
            Spoken::Nothing => output.frames().extend_from_slice(&AMQP_HEADER),
            Spoken::SaslOffer => {
                let code = failure_code(error.as_ref());
                write_sasl(&sasl::Outcome { code, additional_data: None }, output);
            }
            Spoken::SaslRequest | Spoken::AmqpHeader => {}
        }
        self.awaiting = Awaiting::Nothing;
    }

    /// Takes one step towards an open connection.
    pub(super) fn read_handshake(
        &mut self,
        input: &mut BytesMut,
        output: &mut Output,
    ) -> Result<Step, Error> {
        let size = match self.awaiting {
            Awaiting::Nothing => {
                input.clear();
                return Ok(Step::Starved);
            }
            Awaiting::LoginResult => return Ok(Step::Starved),
            Awaiting::EitherHeader(_) | Awaiting::SaslHeader(_) | Awaiting::AmqpHeader => {
                let Some(header) = input.first_chunk() else { return Ok(Step::Starved) };
                self.on_header(*header, output)?;
                header.len()
            }
            _ => {
                let frame = Frame::parse(input, self.login_left).map_err(|mut error| {
                    let limit = self.config.login_size;
                    let note = format!(": {limit} bytes may come before login (login_size)");
                    error.description.get_or_insert_default().push_str(&note);
                    error
                })?;
                let Some(frame) = frame else { return Ok(Step::Starved) };
                match self.awaiting {
                    Awaiting::Open => self.on_first_frame(&frame, output)?,
                    _ => self.on_sasl(&frame, output)?,
                }
                frame.size
            }
        };
        self.login_left = self.login_left.saturating_sub(size);
        input.advance(size);
        Ok(Step::Taken)
    }

    fn on_header(&mut self, header: [u8; 8], output: &mut Output) -> Result<(), Error> {
        self.awaiting = match (&self.awaiting, header) {
            (Awaiting::EitherHeader(mechanisms), SASL_HEADER) => {
                output.frames().extend_from_slice(&SASL_HEADER);
                let sasl_server_mechanisms: Symbols = mechanisms.iter().copied().collect();
                write_sasl(&sasl::Mechanisms { sasl_server_mechanisms }, output);
                self.spoken = Spoken::SaslOffer;
                Awaiting::SaslInit
            }
            (Awaiting::SaslHeader(login), SASL_HEADER) => Awaiting::SaslMechanisms(login.clone()),
            (Awaiting::EitherHeader(_), AMQP_HEADER) => {
                output.frames().extend_from_slice(&AMQP_HEADER);
                self.spoken = Spoken::AmqpHeader;
                self.ask_for_verdict(LoginRequest::Unnamed)
            }
            (Awaiting::AmqpHeader, AMQP_HEADER) => {
                if self.spoken == Spoken::Nothing {
                    output.frames().extend_from_slice(&AMQP_HEADER);
                    self.spoken = Spoken::AmqpHeader;
                }
                Awaiting::Open
            }
            _ => {
                let fault = format!("unexpected protocol header \"{}\"", header.escape_ascii());
                return Err(Error::new(condition::FRAMING_ERROR, fault));
            }
        };
        Ok(())
    }

    fn on_sasl(&mut self, frame: &Frame<'_>, output: &mut Output) -> Result<(), Error> {
        expect_kind(frame, frame::SASL)?;
        match &self.awaiting {
            Awaiting::SaslInit => {
                let (init, _) = frame.decode::<sasl::Init<'_>>()?;
                let (mechanism, response) =
                    (&*init.mechanism, init.initial_response.map(Vec::from));
                self.awaiting = self
                    .ask_for_verdict(LoginRequest::Sasl { mechanism: mechanism.into(), response });
            }
            Awaiting::SaslResponse => {
                let response = frame.decode::<sasl::Response<'_>>()?.0.response;
                self.awaiting = self.ask_for_verdict(LoginRequest::Response(response.into()));
            }
            Awaiting::SaslMechanisms(login) => {
                request_login(login, &frame.decode()?.0, output)?;
                self.awaiting = Awaiting::SaslOutcome;
            }
            _ => match frame.decode::<sasl::Outcome<'_>>()?.0.code {
                sasl::OK => self.start_amqp(output),
                sasl::SYS_TEMP => {
                    let cause = "the peer cannot accept a login at the moment (SASL code 4)";
                    return Err(Error::new(condition::CONNECTION_FORCED, cause));
                }
                code => return Err(denied(format!("the login failed with SASL code {code}"))),
            },
        }
        Ok(())
    }

    fn ask_for_verdict(&mut self, attempt: LoginRequest) -> Awaiting {
        self.events.push_back(Event::Login(attempt.into()));
        Awaiting::LoginResult
    }

    fn start_amqp(&mut self, output: &mut Output) {
        output.frames().extend_from_slice(&AMQP_HEADER);
        (self.awaiting, self.spoken) = (Awaiting::AmqpHeader, Spoken::AmqpHeader);
        self.open(output);
    }

    fn on_first_frame(&mut self, frame: &Frame<'_>, output: &mut Output) -> Result<(), Error> {
        expect_kind(frame, frame::AMQP)?;
        if frame.body.is_empty() {
            return Ok(());
        }
        let (Performative::Open(open), _) = frame.decode()? else {
            return Err(illegal("the first frame must be an open"));
        };
        check_open(&open)?;
        let idle_time_out = open.idle_time_out.filter(|millis| *millis > 0);
        self.peer_idle_time_out = idle_time_out.map(|millis| Duration::from_millis(millis.into()));
        self.peer_channel_max = open.channel_max;
        self.writer.max_frame_size = open.max_frame_size as usize;
        output.set_max_frame_size(self.writer.max_frame_size);
        self.awaiting = Awaiting::Frames;
        self.events.push_back(Event::Opened(open));
        Ok(())
    }
}

fn check_open(open: &Open) -> Result<(), Error> {
    let fault = if open.max_frame_size < frame::MIN_MAX_SIZE {
        format!("max-frame-size must be at least {}", frame::MIN_MAX_SIZE)
    } else if open.idle_time_out.is_some_and(|ms| (1..MIN_IDLE_TIME_OUT_MILLIS).contains(&ms)) {
        format!("idle-time-out must be at least {MIN_IDLE_TIME_OUT_MILLIS} ms")
    } else {
        return Ok(());
    };
    Err(Error::new(condition::INVALID_FIELD, fault))
}

/// The SASL code for a login that ends with `error`. Clients stop reconnecting after any code but
/// `sys-temp`, so the other code is used only when the same attempt would fail again.
fn failure_code(error: Option<&Error>) -> u8 {
    match error.map(|error| &*error.condition) {
        Some(
            condition::UNAUTHORIZED_ACCESS | condition::DECODE_ERROR | condition::FRAMING_ERROR,
        ) => sasl::AUTH,
        _ => sasl::SYS_TEMP,
    }
}

fn request_login(login: &Login, offer: &sasl::Mechanisms, out: &mut Output) -> Result<(), Error> {
    let (mechanism, response) = match login {
        Login::Plain { user, password } => (PLAIN, format!("\0{user}\0{password}")),
        Login::None | Login::Anonymous => (ANONYMOUS, String::new()),
    };
    if !offer.sasl_server_mechanisms.contains(mechanism) {
        return Err(denied(format!("the peer does not offer SASL {mechanism}")));
    }
    let initial_response = Some(response.as_bytes());
    write_sasl(&sasl::Init { mechanism: mechanism.into(), initial_response, hostname: None }, out);
    Ok(())
}

fn write_sasl(body: &impl Encode, output: &mut Output) {
    frame::write(frame::SASL, 0, body, 0, output.frames());
}

fn denied(description: impl Into<String>) -> Error {
    Error::new(condition::UNAUTHORIZED_ACCESS, description)
}
