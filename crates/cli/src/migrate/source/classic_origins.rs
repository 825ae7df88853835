//! Finds where the messages in one of Classic's queues were first sent.
//!
//! Classic does not tell an AMQP consumer that, but the queue's MBean shows it for 400 messages. It
//! shows the waiting messages before the delivered ones, so it is asked before each batch.

use std::collections::HashMap;

use ferrymq_amqp::message::Sections;
use ferrymq_amqp::transport::IncomingDelivery;
use serde_json::Value;

use super::jolokia::Jolokia;
use crate::failure::Failure;
use crate::migrate::inventory::{queue_address, topic_address};

pub(in crate::migrate) struct OriginalDestinations<'a> {
    jolokia: &'a Jolokia,
    mbean: &'a str,
    /// FerryMQ's address of the original destination, by message id.
    by_id: HashMap<String, String>,
}

impl<'a> OriginalDestinations<'a> {
    pub(super) fn new(jolokia: &'a Jolokia, mbean: &'a str) -> Self {
        Self { jolokia, mbean, by_id: HashMap::new() }
    }

    /// Reads those of the next messages. This must be done before they are received.
    pub(in crate::migrate) async fn look_ahead(&mut self) -> Result<(), Failure> {
        self.by_id.clear();
        self.browse().await
    }

    /// Returns the original destination of each message in `batch`.
    pub(in crate::migrate) async fn of(
        &mut self,
        batch: &[IncomingDelivery],
    ) -> Result<Vec<Option<String>>, Failure> {
        if batch.iter().any(|delivery| self.find(delivery).is_none()) {
            self.browse().await?;
        }
        Ok(batch.iter().map(|delivery| self.find(delivery).cloned()).collect())
    }

    fn find(&self, delivery: &IncomingDelivery) -> Option<&String> {
        let id = Sections::parse(&delivery.payload).ok()?.properties().ok()?.message_id?;
        // Classic adds a prefix to an id that an AMQP client has set.
        let prefixes = ["", "ID:", "ID:AMQP_NO_PREFIX:"];
        prefixes.iter().find_map(|prefix| self.by_id.get(&format!("{prefix}{id}")))
    }

    async fn browse(&mut self) -> Result<(), Failure> {
        let entry = |message: &Value| {
            let address = match message["OriginalDestination"].as_str()?.split_once("://")? {
                ("queue", name) => queue_address(name),
                ("topic", name) => topic_address(name),
                _ => return None,
            };
            Some((message["JMSMessageID"].as_str()?.into(), address))
        };
        let messages = self.jolokia.call(self.mbean, "browse()").await?;
        self.by_id.extend(messages.as_array().into_iter().flatten().filter_map(entry));
        Ok(())
    }
}
