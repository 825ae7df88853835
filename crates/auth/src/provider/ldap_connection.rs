//! The client side of LDAP's bind and search operations (RFC 4511).
//!
//! A directory's response is untrusted input. Its size is limited, and any defect in it is an error.

use std::io;

use bytes::BytesMut;
use ldap3::asn1::{ASNTag, write};
use rasn::prelude::*;
use rasn_ldap::{
    AuthenticationChoice, BindRequest, BindResponse, Controls, ExtendedResponse, Filter,
    LdapMessage, MessageId, ProtocolOp, ResultCode, SearchRequest, SearchRequestDerefAliases,
    SearchRequestScope, SearchResultDone, SearchResultEntry, SearchResultReference, UnbindRequest,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const LDAP_VERSION: u8 = 3;
const SEQUENCE_TAG: u8 = 0x30;

/// How much a directory may send on one connection, which serves one login.
const MAX_RESPONSE_BYTES: usize = 2 << 20;

/// How many characters of a directory's diagnostic message are kept for the log.
const MAX_DIAGNOSTIC_CHARS: usize = 200;

/// A connection with one operation in progress at a time. The caller sets the time limit.
pub(super) struct Connection<S> {
    stream: S,
    message_id: MessageId,
    /// How much of [`MAX_RESPONSE_BYTES`] is left.
    budget: usize,
}

/// An entry that a search has found.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) dn: String,
    /// The name of each attribute, and those of its values that are text.
    attributes: Vec<(String, Vec<String>)>,
}

/// Why an operation failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The directory answered with this result code and diagnostic message.
    #[error("the result is {name}: {1:?}", name = code_name(*.0))]
    Result(ResultCode, String),
    #[error("the response is malformed: {0}")]
    Malformed(&'static str),
    #[error("the responses to one login are larger than {} MiB", MAX_RESPONSE_BYTES >> 20)]
    TooLarge,
    #[error("the request cannot be encoded")]
    Request,
}

/// An `LDAPMessage` that can hold only the responses below. Unlike a request, none of them is
/// recursive.
#[derive(AsnType, Decode)]
struct Envelope {
    message_id: MessageId,
    response: Response,
    #[rasn(tag(0))]
    _controls: Option<Controls>,
}

#[derive(AsnType, Decode)]
#[rasn(choice)]
enum Response {
    Bind(BindResponse),
    Entry(SearchResultEntry),
    Reference(#[expect(dead_code, reason = "referrals are not followed")] SearchResultReference),
    Done(SearchResultDone),
    /// The notice with which a directory closes the connection (section 4.4.1).
    Notice(ExtendedResponse),
}

/// Parses the text form of a filter (RFC 4515).
pub(super) fn parse_filter(text: &str) -> Option<Filter> {
    let mut encoded = BytesMut::new();
    write::encode_into(&mut encoded, ldap3::parse_filter(text).ok()?.into_structure()).ok()?;
    rasn::ber::decode(&encoded).ok()
}

impl<S: AsyncRead + AsyncWrite + Unpin> Connection<S> {
    pub(super) fn new(stream: S) -> Self {
        Self { stream, message_id: 0, budget: MAX_RESPONSE_BYTES }
    }

    /// Performs a simple bind (section 4.2).
    pub(super) async fn bind(&mut self, dn: &str, password: &str) -> Result<(), Error> {
        let password = AuthenticationChoice::Simple(password.as_bytes().to_vec().into());
        let request = BindRequest::new(LDAP_VERSION, dn.into(), password);
        self.send(ProtocolOp::BindRequest(request)).await?;
        match self.receive().await? {
            Response::Bind(bind) => check(bind.result_code, &bind.diagnostic_message),
            _ => Err(Error::Malformed("it is not the response to a bind")),
        }
    }

    /// Searches a subtree, and fails with `sizeLimitExceeded` if it has more than `limit` matches.
    /// Referrals are not followed.
    pub(super) async fn search(
        &mut self,
        base: &str,
        filter: &str,
        attributes: &[&str],
        limit: u32,
    ) -> Result<Vec<Entry>, Error> {
        let (time_limit, types_only) = (0, false);
        let request = SearchRequest::new(
            base.into(),
            SearchRequestScope::WholeSubtree,
            SearchRequestDerefAliases::NeverDerefAliases,
            limit,
            time_limit,
            types_only,
            parse_filter(filter).ok_or(Error::Request)?,
            attributes.iter().map(|name| (*name).into()).collect(),
        );
        self.send(ProtocolOp::SearchRequest(request)).await?;
        let mut found = Vec::new();
        loop {
            match self.receive().await? {
                Response::Entry(_) if found.len() == limit as usize => {
                    return Err(Error::Result(ResultCode::SizeLimitExceeded, String::new()));
                }
                Response::Entry(entry) => found.push(entry.into()),
                Response::Reference(_) => {}
                Response::Done(SearchResultDone(result)) => {
                    return check(result.result_code, &result.diagnostic_message).map(|()| found);
                }
                _ => return Err(Error::Malformed("it is not the response to a search")),
            }
        }
    }

    /// Unbinds and closes the connection. Errors are ignored, because the work is done.
    pub(super) async fn close(mut self) {
        let _ = self.send(ProtocolOp::UnbindRequest(UnbindRequest)).await;
        let _ = self.stream.shutdown().await;
    }

    async fn send(&mut self, request: ProtocolOp) -> Result<(), Error> {
        self.message_id += 1;
        let encoded = rasn::ber::encode(&LdapMessage::new(self.message_id, request));
        self.stream.write_all(&encoded.map_err(|_| Error::Request)?).await?;
        Ok(self.stream.flush().await?)
    }

    async fn receive(&mut self) -> Result<Response, Error> {
        let envelope = rasn::ber::decode::<Envelope>(&self.read_message().await?);
        let envelope = envelope.map_err(|_| Error::Malformed("it is not an LDAP response"))?;
        if let Response::Notice(notice) = &envelope.response {
            check(notice.result_code, &notice.diagnostic_message)?;
        }
        if envelope.message_id != self.message_id {
            return Err(Error::Malformed("it has the message id of another request"));
        }
        Ok(envelope.response)
    }

    /// Reads one message, which is a BER sequence with a definite length (section 5.1).
    async fn read_message(&mut self) -> Result<Vec<u8>, Error> {
        let mut message = vec![0; 2];
        self.stream.read_exact(&mut message).await?;
        let length = match (message[0], message[1]) {
            (SEQUENCE_TAG, short @ 0..=0x7f) => u64::from(short),
            (SEQUENCE_TAG, long @ 0x81..=0x88) => {
                message.resize(2 + usize::from(long & 0x7f), 0);
                self.stream.read_exact(&mut message[2..]).await?;
                message[2..].iter().fold(0, |length, byte| (length << 8) | u64::from(*byte))
            }
            _ => return Err(Error::Malformed("it is not a sequence with a definite length")),
        };
        let header = message.len();
        let size = usize::try_from(length).unwrap_or(usize::MAX).saturating_add(header);
        self.budget = self.budget.checked_sub(size).ok_or(Error::TooLarge)?;
        message.resize(size, 0);
        self.stream.read_exact(&mut message[header..]).await?;
        Ok(message)
    }
}

fn check(code: ResultCode, diagnostic: &str) -> Result<(), Error> {
    match code {
        ResultCode::Success => Ok(()),
        _ => Err(Error::Result(code, diagnostic.chars().take(MAX_DIAGNOSTIC_CHARS).collect())),
    }
}

/// Returns the name that RFC 4511 gives a result code, such as `noSuchObject`.
fn code_name(code: ResultCode) -> String {
    let mut name = format!("{code:?}");
    name[..1].make_ascii_lowercase();
    name
}

impl From<SearchResultEntry> for Entry {
    fn from(entry: SearchResultEntry) -> Self {
        let attributes = entry.attributes.into_iter().map(|attribute| {
            let values = attribute.vals.iter().filter_map(|value| str::from_utf8(value).ok());
            let values = values.filter(|value| !value.is_empty()).map(String::from).collect();
            (attribute.r#type.0, values)
        });
        Self { dn: entry.object_name.0, attributes: attributes.collect() }
    }
}

impl Entry {
    pub(super) fn values(&self, attribute: &str) -> impl Iterator<Item = &str> {
        let named = self.attributes.iter().filter(|(name, _)| name.eq_ignore_ascii_case(attribute));
        named.flat_map(|(_, values)| values).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;
    use rasn_ldap::{LdapResult, PartialAttribute};

    use super::*;

    /// Returns a directory's responses to a bind, and to a search that finds `entries` entries.
    fn responses(entries: usize) -> Vec<u8> {
        let bound = BindResponse::new(ResultCode::Success, "".into(), "".into(), None, None);
        let uid = SetOf::from_vec(vec![b"ann".to_vec().into(), vec![0xff].into()]);
        let uid = PartialAttribute::new("uid".into(), uid);
        let entry = ProtocolOp::SearchResEntry(SearchResultEntry::new("cn=a".into(), vec![uid]));
        let reference = SearchResultReference(vec!["ldaps://elsewhere".into()]);
        let done = SearchResultDone(LdapResult::new(ResultCode::Success, "".into(), "".into()));
        let mut all = vec![(1, ProtocolOp::BindResponse(bound))];
        all.extend(vec![(2, entry); entries]);
        all.extend([
            (2, ProtocolOp::SearchResRef(reference)),
            (2, ProtocolOp::SearchResDone(done)),
        ]);
        let encode = |(id, response)| rasn::ber::encode(&LdapMessage::new(id, response)).unwrap();
        all.into_iter().flat_map(encode).collect()
    }

    /// Binds, and searches for one entry, on a connection that receives `input`.
    fn look_up(input: &[u8]) -> Result<Vec<Entry>, Error> {
        let mut connection = Connection::new(tokio::io::join(input, tokio::io::sink()));
        let exchange = async {
            connection.bind("cn=broker", "secret").await?;
            connection.search("dc=org", "(uid=ann)", &["uid"], 1).await
        };
        exchange.now_or_never().expect("the streams are in memory")
    }

    #[test]
    fn a_search_returns_the_text_values_of_no_more_entries_than_it_asked_for() {
        let found = look_up(&responses(1)).unwrap();
        assert_eq!((found.len(), found[0].dn.as_str()), (1, "cn=a"));
        assert_eq!(found[0].values("UID").collect::<Vec<_>>(), ["ann"]);
        let error = look_up(&responses(2)).unwrap_err();
        assert_eq!(error.to_string(), "the result is sizeLimitExceeded: \"\"");
    }

    #[test]
    fn responses_that_are_cut_short_are_an_error() {
        let whole = responses(1);
        for length in 0..whole.len() {
            assert!(matches!(look_up(&whole[..length]), Err(Error::Io(_))), "{length}");
        }
    }

    #[test]
    fn every_kind_of_filter_keeps_its_encoding() {
        for text in [
            "(&(a=b))",
            "(|(a=b))",
            "(!(a=b))",
            r"(a=\2a\28é)",
            "(a=b*c*d)",
            "(a>=1)",
            "(a<=1)",
            "(a=*)",
            "(a~=b)",
            "(member:1.2.840.113556.1.4.1941:=cn=a)",
            "(ou:dn:=a)",
        ] {
            let mut expected = BytesMut::new();
            let parsed = ldap3::parse_filter(text).unwrap().into_structure();
            write::encode_into(&mut expected, parsed).unwrap();
            let encoded = rasn::ber::encode(&parse_filter(text).unwrap()).unwrap();
            assert_eq!(encoded, expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 20_000,
            rng_seed: RngSeed::Fixed(4511),
            ..ProptestConfig::default()
        })]

        #[test]
        fn damaged_responses_give_an_error_or_at_most_one_entry(
            edits in prop::collection::vec((any::<Index>(), any::<u8>(), 0..4), 1..5),
        ) {
            let mut input = responses(1);
            for (position, byte, kind) in edits {
                let position = position.index(input.len());
                match kind {
                    0 => input.insert(position, byte),
                    1 => _ = input.remove(position),
                    2 => input[position] ^= 1 << (byte % 8),
                    _ => input[position] = byte,
                }
            }
            prop_assert!(look_up(&input).map_or(true, |found| found.len() <= 1));
        }

        #[test]
        fn a_bind_succeeds_only_with_a_result_code_of_zero(
            fields in prop::collection::vec(prop_oneof![0..11u8, any::<u8>()], 0..24),
        ) {
            let length = fields.len() as u8;
            let header = [SEQUENCE_TAG, length + 5, 0x02, 1, 1, 0x61, length];
            let input = [&header, fields.as_slice()].concat();
            let mut connection = Connection::new(tokio::io::join(&*input, tokio::io::sink()));
            let result = connection.bind("cn=a", "secret").now_or_never().unwrap();
            prop_assert!(result.is_err() || (fields[0], fields[2]) == (0x0a, 0));
        }
    }
}
