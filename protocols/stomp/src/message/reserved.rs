//! The reserved headers of `SEND` and `MESSAGE`. Every other header is an application property.

/// Says whether a reserved header of a `SEND` is forwarded to consumers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeaderRole {
    /// The header applies to one frame only, or the broker writes its own value. It is not
    /// forwarded.
    Frame,
    /// The header is forwarded unchanged.
    Field,
    /// The header describes the body, and is forwarded only if the body is not re-encoded.
    Body,
}

macro_rules! reserved_headers {
    ($($role:ident { $($variant:ident $name:literal)* })*) => {
        /// A header that has a meaning in STOMP or to the broker, and so is not an application
        /// property.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum ReservedHeader {
            $($($variant,)*)*
        }

        impl ReservedHeader {
            pub(crate) const COUNT: usize = [$($($name,)*)*].len();

            #[inline]
            pub(crate) fn named(name: &[u8]) -> Option<Self> {
                $($(if name == $name.as_bytes() {
                    return Some(Self::$variant);
                })*)*
                None
            }

            #[inline]
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $($(Self::$variant => $name,)*)*
                }
            }

            #[inline]
            pub(crate) fn role(self) -> HeaderRole {
                match self {
                    $($(Self::$variant)|* => HeaderRole::$role,)*
                }
            }
        }
    };
}

reserved_headers! {
    Frame {
        Destination "destination" DestinationType "destination-type"
        Receipt "receipt" Transaction "transaction" ContentLength "content-length"
        MessageId "message-id" Subscription "subscription" Ack "ack"
        Redelivered "redelivered" DeliveryCount "JMSXDeliveryCount"
        Persistent "persistent" Priority "priority" Expires "expires" Timestamp "timestamp"
    }
    Field {
        SendersId "amqp-message-id" CorrelationId "correlation-id" ReplyTo "reply-to"
        Subject "type" Expiration "expiration" PropertyTypes "property-types"
        UserId "JMSXUserID" GroupId "JMSXGroupID" GroupSequence "JMSXGroupSeq"
    }
    Body {
        ContentType "content-type" ContentEncoding "content-encoding"
        BodyType "body-type" BodyFormat "body-format"
        Transformation "transformation" ClassicType "amq-msg-type"
    }
}
