//! The start of a connection: the negotiation of the wire format, and the login.

use std::time::Duration;

use ferrymq_jms::heap::HeapSize;
use ferrymq_jms::{Condition, Heartbeats, Limits, LoginRequest, Output, Refusal};

use super::failure::Package;
use super::replies::Replies;
use crate::codec::command::{BrokerInfo, ConnectionInfo};
use crate::codec::{
    Absent, BrokerId, CommandHeader, Structure, Text, Version, WireFormatInfo, text,
};

const PRODUCT: &str = "FerryMQ";

/// The shortest time between two heart-beats, whatever a client asks for.
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);

/// The longest silence that a client can be allowed, unless it turns heart-beats off.
const MAX_INACTIVITY: Duration = Duration::from_secs(365 * 24 * 3600);

/// Answers the client's `WireFormatInfo`, and returns what writes all further replies.
pub(super) fn answer_offer(
    offer: &WireFormatInfo,
    broker_id: &str,
    output: &mut Output,
) -> Result<Replies, Refusal> {
    let answer = WireFormatInfo {
        version: Version::MAX.number(),
        // Each side takes the lower of the two times, so the client's choice applies.
        max_inactivity_ms: offer.max_inactivity_ms,
        provider_name: Some(PRODUCT.into()),
        provider_version: Some(env!("CARGO_PKG_VERSION").into()),
    };
    answer.write_frame(output.frames());
    let version = Version::negotiate(offer.version).ok_or_else(|| {
        Condition::Unsupported.because(format!(
            "OpenWire version {} is too old; use a client from ActiveMQ 5.6 or later",
            offer.version
        ))
    })?;
    let replies = Replies::new(version, Package::of_client(offer.provider_version.as_deref()));
    write_broker_info(&replies, broker_id, "", output);
    Ok(replies)
}

/// Introduces the broker. A transaction manager joins the work of two connections in one XA branch if
/// they have the same broker id, and a branch belongs to one user, so the id includes the user.
pub(super) fn write_broker_info(replies: &Replies, id: &str, user: &str, output: &mut Output) {
    let id = format!("{id}/{user}");
    let id = text::encode(&id);
    let info = BrokerInfo {
        broker_id: BrokerId { value: Text(&id) },
        url: None,
        peers: Absent,
        name: Some(Text(PRODUCT.as_bytes())),
        network: Default::default(),
    };
    replies.write(output, &info);
}

pub(super) fn heartbeats(offer: &WireFormatInfo, limits: &Limits) -> Heartbeats {
    let period = Duration::from_millis(offer.max_inactivity_ms.unsigned_abs()).min(MAX_INACTIVITY);
    let period = Some(period).filter(|period| !period.is_zero());
    Heartbeats {
        send_within: period.map(|period| (period / 3).max(MIN_HEARTBEAT_INTERVAL)),
        expect_within: period.map(|period| limits.allowed_silence(period)),
    }
}

/// Returns the name and version of the client's library.
pub(super) fn product(offer: &WireFormatInfo) -> Option<String> {
    let version = offer.provider_version.as_deref().unwrap_or_default();
    Some(format!("{} {version}", offer.provider_name.as_deref()?).trim_end().to_owned())
}

/// What the broker keeps of a client's first `ConnectionInfo`.
pub(super) struct Login {
    pub(super) header: CommandHeader,
    pub(super) connection_id: String,
    pub(super) client_id: Option<String>,
    /// The user name, which is empty if the client gave none.
    pub(super) user: String,
    pub(super) is_fault_tolerant: bool,
    pub(super) is_reconnect: bool,
}

impl HeapSize for Login {
    fn heap_size(&self) -> usize {
        self.connection_id.heap_size() + self.client_id.heap_size() + self.user.heap_size()
    }
}

impl Login {
    /// Decodes the fields of a `ConnectionInfo`, and also returns its credentials.
    pub(super) fn read(
        header: CommandHeader,
        fields: &[u8],
        replies: &Replies,
        limits: &Limits,
    ) -> Result<(Self, Option<LoginRequest>), Refusal> {
        let info = ConnectionInfo::parse_all(fields, replies.version())?;
        let connection_id = info.connection_id.value.decoded().into_owned();
        // Replies repeat the id, so it has to be written as it arrived.
        if *text::encode(&connection_id) != *info.connection_id.value.0
            || connection_id.len() > limits.name_size
        {
            let limit = limits.name_size;
            let reason = format!("a connection id must be valid text of at most {limit} bytes");
            return Err(Condition::Invalid.because(reason));
        }
        let user = info.user_name.unwrap_or_default().into_owned();
        let request = match info.password.unwrap_or_default() {
            password if user.is_empty() && password.is_empty() => LoginRequest::Anonymous,
            password => {
                LoginRequest::Password { user: user.clone(), readings: vec![password.into()] }
            }
        };
        let login = Self {
            header,
            connection_id,
            client_id: info.client_id.map(String::from),
            user,
            is_fault_tolerant: info.fault_tolerant,
            is_reconnect: info.failover_reconnect,
        };
        Ok((login, Some(request)))
    }
}
