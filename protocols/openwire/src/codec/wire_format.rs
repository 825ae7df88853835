//! The first frame in each direction, in which the two sides offer their options.

use ferrymq_jms::{Limits, Value};

use super::primitive::{self, TextForm};
use super::{DecodeError, Encode, decode, length_prefixed, type_code};

const MAGIC: &[u8] = b"ActiveMQ";
const MAX_INACTIVITY: &str = "MaxInactivityDuration";

/// The options of `WireFormatInfo` that matter once the encoding is loose.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WireFormatInfo {
    /// The newest wire version that the sender knows.
    pub version: i32,
    /// How many milliseconds of silence the sender allows. Zero means any.
    pub max_inactivity_ms: i64,
    /// The name of the sender's product.
    pub provider_name: Option<String>,
    /// The version of the sender's product.
    pub provider_version: Option<String>,
}

impl WireFormatInfo {
    /// Parses a frame from its type code on.
    pub fn parse(frame: &[u8], limits: &Limits) -> Result<Self, DecodeError> {
        let fields = frame
            .strip_prefix(&[type_code::WIRE_FORMAT_INFO])
            .and_then(|rest| rest.strip_prefix(MAGIC))
            .ok_or(DecodeError::Invalid("the first frame is not WireFormatInfo"))?;
        let (_, (version, options)): (_, (_, Option<&[u8]>)) = decode(fields)?;
        let options = options.map_or(Ok(Vec::new()), |map| primitive::read_map(map, limits))?;
        let option = |name| {
            options.iter().find_map(|(key, value)| (key.as_str() == Some(name)).then_some(value))
        };
        let text = |name| option(name).and_then(Value::as_str).map(str::to_owned);
        Ok(Self {
            version,
            max_inactivity_ms: option(MAX_INACTIVITY).and_then(Value::as_i64).unwrap_or(0).max(0),
            provider_name: text("ProviderName"),
            provider_version: text("ProviderVersion"),
        })
    }

    /// Appends the frame. An option is in force only if both sides offer it, so this selects the loose
    /// encoding, without the cache and without stack traces.
    pub fn write_frame(&self, out: &mut Vec<u8>) {
        let options = [
            ("TightEncodingEnabled", false.into()),
            ("CacheEnabled", false.into()),
            ("StackTraceEnabled", false.into()),
            ("SizePrefixDisabled", false.into()),
            ("TcpNoDelayEnabled", true.into()),
            (MAX_INACTIVITY, self.max_inactivity_ms.into()),
            // The Java client misspells this name. It sends no heart-beat before this time is over.
            ("MaxInactivityDurationInitalDelay", (self.max_inactivity_ms / 3).into()),
            // A client applies this limit to dispatches too. A send that is too large is refused.
            ("MaxFrameSize", i64::MAX.into()),
            ("ProviderName", self.provider_name.as_deref().unwrap_or_default().into()),
            ("ProviderVersion", self.provider_version.as_deref().unwrap_or_default().into()),
        ];
        let options = options.map(|(name, value)| (Value::from(name), value));
        length_prefixed(out, |out| {
            out.push(type_code::WIRE_FORMAT_INFO);
            out.extend_from_slice(MAGIC);
            (self.version, true).encode(out);
            length_prefixed(out, |out| primitive::write_map(out, &options, TextForm::Modified));
        });
    }
}
