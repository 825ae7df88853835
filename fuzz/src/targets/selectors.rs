//! Fuzzes selectors. The first line of the input is a selector, and the others are a message's
//! headers. Boolean identities must hold, and a message must match alike in both protocols.

use ferrymq_jms::{Conversion, Selector, SelectorInput};

use crate::samples::{limits, now, stamped};
use crate::translation::over_amqp;

pub(super) const DICTIONARY: &str = "AND OR NOT IS NULL IN LIKE ESCAPE BETWEEN TRUE FALSE <> >= '%_' '' \
    0x 0b 1e308 9223372036854775807 -2147483648 hyphenated_props: convert_string_expressions: \
    JMSPriority JMSType JMSMessageID JMSCorrelationID JMSDeliveryMode JMSTimestamp JMSExpiration \
    JMSRedelivered JMSXDeliveryCount JMSDestination JMSReplyTo JMSXGroupID JMSXGroupSeq AMQDurable \
    =byte =int =ulong =float =double =char =symbol =timestamp =null NaN Infinity é 😀";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let headers = "n:7\ns:abc\nt:true\nx:1.5\nproperty-types:n=long,t=boolean\ntype:order";
    [
        "n + 2 * -x / 3 % 4 BETWEEN 1 AND 0x10 OR NOT t",
        "s LIKE '%a_!%c' ESCAPE '!' AND s NOT IN ('a', 'it''s')",
        "(u IS NULL) = t AND \"s\" <> 'b' AND JMSType = 'order' AND JMSPriority >= 4",
    ]
    .map(|selector| format!("{selector}\n{headers}").into())
    .into()
}

pub(super) fn check(input: &[u8]) {
    let Ok(input) = str::from_utf8(input) else { return };
    let (text, headers) = input.split_once('\n').unwrap_or((input, "n:1"));
    let send = |headers| {
        ferrymq_stomp::read_send(format!("SEND\n{headers}\n\n\0").into(), &limits(), now())
    };
    let message =
        stamped(send(headers).or_else(|_| send("n:1")).expect("the fallback header is valid"));
    let translated = over_amqp(&message, 0);
    for conversion in [Conversion::Untyped, Conversion::AllStrings] {
        let parse = |text: &str| Selector::parse(text, conversion, &limits());
        let selector = match parse(text) {
            Ok(Some(selector)) => selector,
            Ok(None) => return assert!(text.trim().is_empty()),
            Err(refusal) => {
                let says_where = refusal.reason.contains("at position ");
                return assert!(says_where || text.len() > limits().selector_size, "{refusal}");
            }
        };
        let candidate = SelectorInput::new(&message, 0);
        let matches = selector.matches(&candidate);
        // These may fail to parse because of a prefix or a limit, which gives `None`.
        let of = |text: String| Some(parse(&text).ok()??.matches(&candidate));
        assert_ne!(of(format!("NOT (NOT ({text}))")), Some(!matches));
        assert_ne!(of(format!("({text}) OR FALSE")), Some(!matches));
        assert_ne!(of(format!("({text}) AND NOT ({text})")), Some(true));
        // These fields depend on how the message is encoded, so they may differ between protocols.
        let depends_on_encoding =
            ["Size", "MessageID", "AMQUserID", "ReplyTo"].map(|field| text.contains(field));
        let in_amqp = selector.matches(&SelectorInput::new(&translated, 0));
        if conversion == Conversion::AllStrings && !depends_on_encoding.contains(&true) {
            assert_eq!(in_amqp, matches, "over AMQP");
        }
    }
}
