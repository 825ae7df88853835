//! A bridge to another broker, and the record of its outages. See `docs/bridges.md`.
//!
//! The protocol crates move the messages as the bridge's [`BridgeSpec`] describes. The server opens the
//! connection and drives it.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use ferrymq_jms::bridge::{BridgeSpec, BridgeStats, Direction};
use ferrymq_jms::{
    Broker, Connection, Conversion, DetachReason, Limits, Output, Refusal, Selector, Timestamp,
};
use ferrymq_net::{Credentials, Dialer, Protocol, Url};
use ferrymq_router::{ClientSession, Memory, Principal, Router};
use ferrymq_system::clock;
use parking_lot::Mutex;

use super::Error;
use crate::config::BridgeSettings;

/// How many messages may be in flight at once, unless the settings give a `window`.
const DEFAULT_WINDOW: u32 = 4096;

/// Creates a protocol's state for a new connection, and writes its first bytes.
type Dial = fn(Arc<BridgeSpec>, &mut Output) -> Box<dyn Connection>;

pub(crate) struct Bridge {
    settings: BridgeSettings,
    /// The hash of each certificate and key that `dialer` has read.
    tls_files: Vec<u64>,
    dial: Dial,
    pub(crate) plan: Arc<BridgeSpec>,
    pub(crate) url: Url,
    pub(crate) dialer: Dialer,
    pub(crate) outages: Mutex<Outages>,
}

/// The record of a bridge's outages. An outage lasts from a failure until a connection works again,
/// however many attempts that takes.
#[derive(Clone, Default)]
pub(crate) struct Outages {
    pub(crate) count: u64,
    /// How many connections have ended or could not be established.
    pub(crate) failures: u64,
    /// When the last outage began, unless it is known to have ended.
    pub(crate) since: Option<Timestamp>,
    /// The time and cause of the last failure.
    pub(crate) last: Option<(Timestamp, String)>,
}

impl Outages {
    /// Records a failure, and returns whether its cause differs from that of the previous one.
    pub(crate) fn record_failure(&mut self, cause: &str, now: Timestamp) -> bool {
        self.count += u64::from(self.since.is_none());
        self.since.get_or_insert(now);
        self.failures += 1;
        self.last.replace((now, cause.into())).is_none_or(|(_, last)| last != cause)
    }

    /// Records that a connection has worked, so that the next failure begins a new outage.
    pub(crate) fn end(&mut self) {
        self.since = None;
    }
}

/// Validates the settings of all bridges and creates them. `router` resolves their addresses.
pub(super) fn plan(
    all: &[BridgeSettings],
    router: &Arc<Router>,
    limits: Limits,
    secret: u64,
) -> Result<Vec<Arc<Bridge>>, Error> {
    let bridges = all.iter().enumerate().map(|(index, settings)| {
        let is_repeat = all[..index].iter().any(|earlier| earlier.name == settings.name);
        let bridge = match settings.name.as_str() {
            _ if is_repeat => Err("an earlier bridge has the same name".into()),
            name if name.is_empty() || name.contains(char::is_control) => {
                Err("its name is empty, or has a control character".into())
            }
            _ => Bridge::new(settings, router, limits, secret),
        };
        bridge.map(Arc::new).map_err(|why| Error::Bridge(settings.name.clone(), why))
    });
    bridges.collect()
}

impl Bridge {
    fn new(
        settings: &BridgeSettings,
        router: &Arc<Router>,
        limits: Limits,
        secret: u64,
    ) -> Result<Self, String> {
        let refused = |refusal: Refusal| refusal.reason;
        let mut broker =
            ClientSession::new(Arc::clone(router), Principal::Bridge, clock::Now::read());
        let url = Credentials::complete(settings.login.as_ref(), &settings.url)?;
        let dial: Dial = match url.protocol {
            Protocol::Amqp => |plan, output| Box::new(ferrymq_amqp::Bridge::dial(plan, output)),
            Protocol::Stomp => |plan, output| Box::new(ferrymq_stomp::Bridge::dial(plan, output)),
            Protocol::OpenWire => return Err("a bridge speaks AMQP or STOMP, not OpenWire".into()),
        };
        let hash =
            |path: &mut PathBuf| xxhash_rust::xxh3::xxh3_64(&fs::read(path).unwrap_or_default());
        let tls_files = settings.tls.clone().paths().map(hash).collect();
        let dialer = Dialer::for_urls(&settings.tls, [&url])?;
        let local = broker.resolve(&settings.local, None).map_err(refused)?;
        let remote = settings.remote(&url, &local)?;
        let selector = settings.selector.as_deref().unwrap_or_default();
        // The remote address is normalized, so that a bridge in the opposite direction gets the
        // same mark, whatever its protocol and spelling.
        let remote_name =
            broker.resolve(&remote.address, remote.kind).map(|address| address.to_string());
        let ends = format!(
            "{local} {} {}",
            url.authority(),
            remote_name.as_ref().unwrap_or(&remote.address)
        );
        let hop_id = xxhash_rust::xxh3::xxh3_64_with_seed(ends.as_bytes(), secret);
        let plan = BridgeSpec {
            name: settings.name.clone(),
            direction: settings.direction,
            dead_letters: router.dead_letters_of(local.destination()).into(),
            local,
            remote,
            selector: Selector::parse(selector, Conversion::Untyped, &limits).map_err(refused)?,
            window: settings.window.map_or(DEFAULT_WINDOW, |window| window.get().into()),
            hop_id: settings.loop_guard.unwrap_or(true).then(|| format!("{hop_id:016x}")),
            limits,
            largest_message: Memory::largest_message(broker.memory().limit()),
            progress: BridgeStats::default(),
        };
        let (settings, outages) = (settings.clone(), Mutex::default());
        let bridge = Self { settings, tls_files, dial, plan: plan.into(), url, dialer, outages };
        bridge.prepare(router).map(|()| bridge).map_err(refused)
    }

    /// Returns whether the two bridges would behave alike, so that one need not replace the other.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.plan, &other.plan);
        self.settings.has_same_options_as(&other.settings)
            && (&self.url, &self.tls_files) == (&other.url, &other.tls_files)
            && (&ours.local, ours.remote.kind) == (&theirs.local, theirs.remote.kind)
            && (ours.limits, ours.reading_limits()) == (theirs.limits, theirs.reading_limits())
    }

    /// Checks the bridge's local end against `router`. For a bridge out of a topic, this also
    /// creates the subscription, which collects messages from then on.
    pub(crate) fn prepare(&self, router: &Arc<Router>) -> Result<(), Refusal> {
        let mut session =
            ClientSession::new(Arc::clone(router), Principal::Bridge, clock::Now::read());
        let checked = match self.plan.direction {
            Direction::Out => session.subscribe(self.plan.subscription()).map(drop),
            Direction::In => session.check_target(&self.plan.local),
        };
        session.close(DetachReason::Clean, false);
        checked
    }

    /// Creates the protocol state for a new connection, and writes its first bytes to `output`.
    pub(crate) fn connection(&self, output: &mut Output) -> Box<dyn Connection> {
        (self.dial)(Arc::clone(&self.plan), output)
    }
}
