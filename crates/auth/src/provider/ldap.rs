//! Checks a password by binding to an LDAP directory as its user (RFC 4513), and reads the user's
//! groups.

use std::net::IpAddr;
use std::path::Path;

use foldhash::HashMap;
use parking_lot::Mutex;
use rasn_ldap::ResultCode;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::client::TlsStream;
use tracing::debug;

use super::client::Client;
use super::ldap_connection::{Connection, Entry, Error};
use super::ldap_settings::{LdapSettings, ServiceAccount};
use super::{Failure, Identity, Source};
use crate::UserName;
use crate::login_scheduler::LoginScheduler;
use crate::password::sign;

const LDAPS_PORT: u16 = 636;
const MAX_CONNECTIONS: usize = 8;
const MAX_CACHED_LOGINS: usize = 10_000;
const MAX_GROUPS: u32 = 10_000;
const MEMBER_OF: &str = "memberOf";

/// The result codes with which directories refuse a wrong password or a locked account.
const BIND_REFUSALS: [ResultCode; 5] = [
    ResultCode::ConstraintViolation,
    ResultCode::InappropriateAuthentication,
    ResultCode::InvalidCredentials,
    ResultCode::InsufficientAccessRights,
    ResultCode::UnwillingToPerform,
];

type Ldap = Connection<TlsStream<TcpStream>>;

/// The directory, with the logins that it has confirmed recently.
pub(crate) struct Directory {
    pub(super) settings: LdapSettings,
    pub(super) source: Source,
    service_account: Option<ServiceAccount>,
    client: Client,
    scheduler: LoginScheduler,
    /// Each login and the time of its check, by a hash of its name and password under `secret`.
    cache: Mutex<HashMap<[u8; 32], (Identity, Instant)>>,
    secret: [u8; 32],
}

impl Directory {
    pub(super) fn new(settings: LdapSettings, base: &Path) -> Result<Self, String> {
        settings.check()?;
        Ok(Self {
            service_account: settings.service_account(base)?,
            client: Client::new(settings.ca.as_deref(), base)?,
            scheduler: LoginScheduler::new(MAX_CONNECTIONS),
            cache: Mutex::default(),
            secret: rand::random(),
            source: settings.source(),
            settings,
        })
    }

    /// Returns the user if the directory has confirmed one of these passwords within `cache_time`.
    pub(super) fn cached(&self, name: &str, passwords: &[String]) -> Option<Identity> {
        passwords.iter().find_map(|password| {
            let key = self.cache_key(name, password);
            let (identity, checked_at) = self.cache.lock().get(&key)?.clone();
            (checked_at.elapsed() < self.settings.cache_time).then_some(identity)
        })
    }

    /// Asks the directory whether one of `passwords` is the user's, once it is the turn of the
    /// client's address.
    pub(super) async fn verify(
        &self,
        from: IpAddr,
        name: &str,
        passwords: &[String],
    ) -> Result<Identity, Failure> {
        // A bind with an empty password succeeds and proves nothing (RFC 4513, section 5.1.2). A
        // server may end the password at a NUL.
        let is_usable = |password: &&String| !password.is_empty() && !password.contains('\0');
        let mut passwords: Vec<_> = passwords.iter().filter(is_usable).collect();
        passwords.dedup();
        if passwords.is_empty() || name.parse::<UserName>().is_err() {
            return Err(Failure::Invalid("the name or the password is empty or malformed".into()));
        }
        let ask = async {
            let _turn = self.scheduler.turn(from).await;
            let stream = self.client.connect_tls(&self.settings.url, LDAPS_PORT).await;
            let mut ldap = Ldap::new(stream.map_err(Error::Io).map_err(failed("connecting"))?);
            let identity = self.identify(&mut ldap, name, &passwords).await;
            ldap.close().await;
            identity
        };
        let limit = self.settings.timeout;
        let no_answer = |_| Failure::Unavailable(format!("no answer within {limit:?}"));
        timeout(limit, ask).await.map_err(no_answer)?
    }

    async fn identify(
        &self,
        ldap: &mut Ldap,
        login: &str,
        passwords: &[&String],
    ) -> Result<Identity, Failure> {
        self.bind_as_service(ldap).await?;
        let entry = self.find_user(ldap, login).await?;
        let password = bind_as_user(ldap, &entry.dn, passwords).await?;
        // The directory matches a name in any case, and the broker needs one spelling for a user.
        let attribute = self.settings.name_attribute();
        let name = entry.values(attribute).min().ok_or_else(|| {
            Failure::Unavailable(format!("the entry {:?} shows no {attribute}", entry.dn))
        })?;
        let all = self.find_groups(ldap, name, &entry).await?;
        debug!(user = name, groups = ?all, "the LDAP directory has confirmed a password");
        let is_member = |group: &&String| all.iter().any(|dn| dn.eq_ignore_ascii_case(group));
        let groups = self.settings.roles.keys().filter(is_member).cloned().collect();
        let identity =
            Identity { source: self.source.clone(), name: name.into(), groups, expires: None };
        self.remember(self.cache_key(login, password), &identity);
        Ok(identity)
    }

    async fn bind_as_service(&self, ldap: &mut Ldap) -> Result<(), Failure> {
        let Some(ServiceAccount { dn, password }) = &self.service_account else { return Ok(()) };
        ldap.bind(dn, password).await.map_err(failed("binding as bind_dn"))
    }

    async fn find_user(&self, ldap: &mut Ldap, login: &str) -> Result<Entry, Failure> {
        let LdapSettings { user_base, .. } = &self.settings;
        let attributes = [self.settings.name_attribute(), MEMBER_OF];
        let filter = self.settings.user_filter(login);
        // An empty DN would make the user's bind an anonymous one.
        match ldap.search(user_base, &filter, &attributes, 1).await {
            Ok(mut found) if found.len() == 1 && !found[0].dn.is_empty() => Ok(found.remove(0)),
            Ok(_) => Err(Failure::Invalid("user_filter does not match exactly one entry".into())),
            Err(Error::Result(ResultCode::SizeLimitExceeded, _)) => {
                Err(Failure::Invalid("user_filter matches several entries".into()))
            }
            Err(error) => Err(failed("searching user_base")(error)),
        }
    }

    /// Returns the DNs of the user's groups.
    async fn find_groups(
        &self,
        ldap: &mut Ldap,
        name: &str,
        user: &Entry,
    ) -> Result<Vec<String>, Failure> {
        let Some(base) = &self.settings.group_base else {
            return Ok(user.values(MEMBER_OF).map(String::from).collect());
        };
        self.bind_as_service(ldap).await?;
        // The attribute list "1.1" asks for no attributes (RFC 4511, section 4.5.1.8).
        let filter = self.settings.group_filter(name, &user.dn);
        let found = ldap.search(base, &filter, &["1.1"], MAX_GROUPS).await;
        let found = found.map_err(failed("searching group_base"))?;
        Ok(found.into_iter().map(|group| group.dn).collect())
    }

    fn remember(&self, key: [u8; 32], identity: &Identity) {
        let mut cache = self.cache.lock();
        if cache.len() >= MAX_CACHED_LOGINS {
            cache.clear();
        }
        cache.insert(key, (identity.clone(), Instant::now()));
    }

    fn cache_key(&self, name: &str, password: &str) -> [u8; 32] {
        sign(&sign(&self.secret, name.as_bytes()), password.as_bytes())
    }
}

/// Binds with each password in turn, and returns the one that the directory accepts.
async fn bind_as_user<'a>(
    ldap: &mut Ldap,
    dn: &str,
    passwords: &[&'a String],
) -> Result<&'a str, Failure> {
    for password in passwords {
        match ldap.bind(dn, password).await {
            Ok(()) => return Ok(password),
            Err(Error::Result(code, _)) if BIND_REFUSALS.contains(&code) => {}
            Err(error) => return Err(failed("binding as the user")(error)),
        }
    }
    Err(Failure::Invalid(format!("the directory refused the bind as {dn:?}")))
}

fn failed(step: &'static str) -> impl FnOnce(Error) -> Failure {
    move |error| Failure::Unavailable(format!("{step}: {error}"))
}
