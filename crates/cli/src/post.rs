//! Runs a command of the `ferrymq` crate that consists of one request to the HTTP API.

use std::process::ExitCode;

use http::Method;
use serde::de::DeserializeOwned;

use crate::api::{self, BrokerOptions};
use crate::failure::Failure;
use crate::output;

/// Posts to `path`, prints what `report` makes of the response, and returns the exit code.
pub fn post<T: DeserializeOwned>(
    broker: BrokerOptions,
    path: &str,
    report: impl FnOnce(T) -> Result<String, String>,
) -> ExitCode {
    let request = async {
        let api = broker.open()?;
        let response = api.check_response(api.request(Method::POST, path, String::new()).await?)?;
        output::line(&report(api::parse(response)?).map_err(Failure::other)?)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let result = runtime.map_err(Failure::other).and_then(|runtime| runtime.block_on(request));
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
