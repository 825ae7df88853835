//! Reads Classic's MBeans through Jolokia, which its web console serves.

use http::Method;
use serde_json::{Map, Value, json};

use crate::api::Api;
use crate::failure::{Failure, FailureKind};

pub(super) struct Jolokia(Box<Api>);

impl Jolokia {
    pub(super) fn new(api: Api) -> Self {
        Self(Box::new(api))
    }

    /// Returns these attributes of the broker's MBeans that have these keys, by the MBean's name.
    pub(super) async fn read_all(
        &self,
        keys: &str,
        attributes: &[&str],
    ) -> Result<Map<String, Value>, Failure> {
        let mbean = format!("org.apache.activemq:type=Broker,brokerName=*{keys}");
        match self.request(json!({"type": "read", "mbean": mbean, "attribute": attributes})).await {
            Ok(Value::Object(mbeans)) => Ok(mbeans),
            Ok(other) => Err(Failure::other(format!("Jolokia describes {mbean} as {other}"))),
            Err(why) if why.code == FailureKind::NotFound => Ok(Map::new()),
            Err(why) => Err(why),
        }
    }

    /// Reads one attribute of an MBean, or an array of them.
    pub(super) async fn read(&self, mbean: &str, attribute: Value) -> Result<Value, Failure> {
        self.request(json!({"type": "read", "mbean": mbean, "attribute": attribute})).await
    }

    /// Calls an operation that has no arguments.
    pub(super) async fn call(&self, mbean: &str, operation: &str) -> Result<Value, Failure> {
        self.request(json!({"type": "exec", "mbean": mbean, "operation": operation})).await
    }

    async fn request(&self, request: Value) -> Result<Value, Failure> {
        let answer = self.0.request(Method::POST, "/", request.to_string()).await?;
        let mut answer = self.0.check_response(answer)?;
        let code = match answer["status"].as_u64() {
            Some(200) => return Ok(answer["value"].take()),
            Some(401 | 403) => FailureKind::Denied,
            Some(404) => FailureKind::NotFound,
            _ => FailureKind::Failed,
        };
        let why = answer["error"].as_str().unwrap_or("its answer has no value; check --from-api");
        Err(code.because(format!("Classic's Jolokia failed: {why}")))
    }
}
