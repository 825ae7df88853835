//! Reads the addresses that are typed into the console's forms.

use ferrymq_jms::{Address, Broker, Destination, Kind};
use ferrymq_router::manage::Manager;

use crate::error::Error;
use crate::names::{check_address, from_bare_name};
use crate::session::HttpSession;

/// Parses an address that was typed into a form, in any spelling that a client could use. `kind`
/// applies to a name that has no prefix.
pub(super) async fn parse_address(
    manager: &Manager,
    kind: Kind,
    text: &str,
) -> Result<Address, Error> {
    let text = text.trim();
    if is_plain(kind, text) {
        return from_bare_name(manager, kind, text).await;
    }
    let address = HttpSession::new(manager).client.resolve(text, Some(kind))?;
    if text.contains("::") {
        let reason = format!("{address} names a subscription: give the name of a queue or topic");
        return Err(Error::bad_request(reason));
    }
    check_address(manager, address).await
}

/// Returns the text that [`parse_address`] reads as the destination with exactly this name.
pub(super) fn form_text(kind: Kind, name: &str) -> String {
    match is_plain(kind, name) && name.trim() == name {
        true => name.into(),
        false => Destination::new(kind, name).to_string(),
    }
}

/// Returns whether `text` has no address syntax, so that it names the destination called `text`.
fn is_plain(kind: Kind, text: &str) -> bool {
    Address::parse(text, |_| kind).is_ok_and(|address| address.destination().name() == text)
}
