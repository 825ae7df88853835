//! The metrics that a broker has whether or not it is serving clients.

use std::fmt;
use std::time::SystemTime;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType::{Counter, Gauge};

use super::encode_value;
use crate::ReloadState;
use crate::context::Context;

#[derive(Debug)]
pub(super) struct Process {
    is_active: bool,
    failed_logins: u64,
    settings: ReloadState,
    certificate_expiry: Option<SystemTime>,
}

impl Process {
    pub(super) async fn read(context: &Context, is_active: bool) -> Self {
        let certificate_expiry = match &context.tls {
            Some(tls) => tls.expiry().await,
            None => None,
        };
        Self {
            is_active,
            settings: context.reload_state(),
            failed_logins: context.authenticator.failed_logins(),
            certificate_expiry,
        }
    }
}

impl Collector for Process {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut family =
            encoder.encode_descriptor("build_info", "The broker's version", None, Gauge)?;
        encode_value(family.encode_family(&[("version", env!("CARGO_PKG_VERSION"))])?, Gauge, 1)?;
        let expiry =
            self.certificate_expiry.and_then(|at| at.duration_since(SystemTime::UNIX_EPOCH).ok());
        for (name, kind, help, value) in [
            (
                "active",
                Gauge,
                "1 on the broker that serves, and 0 on a standby or a follower",
                Some(self.is_active.into()),
            ),
            (
                "settings_valid",
                Gauge,
                "0 while the settings file is one that was refused",
                Some(self.settings.error.is_none().into()),
            ),
            (
                "settings_restart_needed",
                Gauge,
                "1 while a changed setting needs a restart",
                Some((!self.settings.needs_restart.is_empty()).into()),
            ),
            ("failed_logins", Counter, "Logins that were refused", Some(self.failed_logins)),
            (
                "certificate_expiry_time_seconds",
                Gauge,
                "When the first certificate of the broker's chain expires",
                expiry.map(|expiry| expiry.as_secs()),
            ),
        ] {
            if let Some(value) = value {
                encode_value(encoder.encode_descriptor(name, help, None, kind)?, kind, value)?;
            }
        }
        Ok(())
    }
}
