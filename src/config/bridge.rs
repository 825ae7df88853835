//! One `[[bridge]]` table. `docs/bridges.md` describes each key.

use std::num::NonZeroU16;
use std::path::PathBuf;

use ferrymq_jms::bridge::{Direction, Remote};
use ferrymq_jms::{Address, Kind};
use ferrymq_net::{ClientTlsSettings, Credentials, Url};
use serde::Deserialize;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct BridgeSettings {
    pub(crate) name: String,
    #[serde(with = "DirectionName")]
    pub(crate) direction: Direction,
    pub(crate) local: String,
    pub(crate) url: Url,
    remote: Option<String>,
    remote_kind: Option<RemoteKind>,
    pub(crate) selector: Option<String>,
    pub(crate) login: Option<Credentials>,
    #[serde(default)]
    pub(crate) tls: ClientTlsSettings,
    virtual_host: Option<String>,
    client_id: Option<String>,
    pub(crate) window: Option<NonZeroU16>,
    pub(crate) loop_guard: Option<bool>,
}

#[derive(Deserialize)]
#[serde(remote = "Direction", rename_all = "lowercase")]
enum DirectionName {
    Out,
    In,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RemoteKind {
    Queue,
    Topic,
}

impl BridgeSettings {
    pub(super) fn paths(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.login.iter_mut().flat_map(|login| &mut login.password_file).chain(self.tls.paths())
    }

    /// Returns whether the two tables have the same values, apart from `url` and `login`. Those are
    /// compared once the password has been read.
    pub(crate) fn has_same_options_as(&self, other: &Self) -> bool {
        fn options(settings: &BridgeSettings) -> impl PartialEq {
            let BridgeSettings {
                name,
                direction,
                local,
                url: _,
                remote,
                remote_kind,
                selector,
                login: _,
                tls,
                virtual_host,
                client_id,
                window,
                loop_guard,
            } = settings;
            let ends = (name, direction, local, remote, remote_kind);
            (ends, selector, tls, virtual_host, client_id, window, loop_guard)
        }
        options(self) == options(other)
    }

    /// Describes the bridge's remote end, at `url`. The remote address and its kind default to
    /// those of `local`.
    pub(crate) fn remote(&self, url: &Url, local: &Address) -> Result<Remote, String> {
        let address = self.remote.clone().unwrap_or_else(|| self.local.clone());
        let bare = match (self.remote_kind, &self.remote) {
            (Some(RemoteKind::Topic), _) => Kind::Topic,
            (None, None) => local.destination().kind(),
            (Some(RemoteKind::Queue), _) | (None, Some(_)) => Kind::Queue,
        };
        let kind = match Address::parse_with_options(&address, |_| bare) {
            _ if address.trim().is_empty() => return Err("the remote address is empty".into()),
            Ok(parsed) if self.remote_kind.is_none() => {
                let target = &parsed.targets()[0];
                target.subscription.is_none().then(|| target.destination.kind())
            }
            // An address that does not parse may be in a spelling of the other broker's own.
            _ => Some(bare),
        };
        Ok(Remote {
            address,
            kind,
            host: url.host.clone(),
            virtual_host: self.virtual_host.clone(),
            client_id: self
                .client_id
                .clone()
                .unwrap_or_else(|| format!("ferrymq-bridge-{}", self.name)),
            login: url.user_and_password(),
        })
    }
}
