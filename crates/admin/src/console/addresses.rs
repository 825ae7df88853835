//! Reads the addresses that are typed into the console's forms.

use ferrymq_jms::{Address, Broker, Destination, Kind};
use ferrymq_router::manage::Manager;

use crate::Error;
use crate::names::{bare, checked};
use crate::session::Session;

/// The address that was typed into a form, in any spelling that a client could use. `kind` applies
/// to a name that has no prefix.
pub(super) async fn typed(manager: &Manager, kind: Kind, text: &str) -> Result<Address, Error> {
    let text = text.trim();
    if is_plain(kind, text) {
        return bare(manager, kind, text).await;
    }
    let address = Session::new(manager).client.resolve(text, Some(kind))?;
    if text.contains("::") {
        let reason = format!("{address} names a subscription: give the name of a queue or topic");
        return Err(Error::bad_request(reason));
    }
    checked(manager, address).await
}

/// The text that [`typed`] reads as the destination with exactly this name.
pub(super) fn spelling(kind: Kind, name: &str) -> String {
    match is_plain(kind, name) && name.trim() == name {
        true => name.into(),
        false => Destination::new(kind, name).to_string(),
    }
}

/// Whether `text` has no address syntax, so that it names the destination called `text`.
fn is_plain(kind: Kind, text: &str) -> bool {
    Address::parse(text, |_| kind).is_ok_and(|address| address.destination().name() == text)
}
