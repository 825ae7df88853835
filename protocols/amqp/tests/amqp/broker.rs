//! A mock broker that records the commands which it receives.

use std::ops::Range;

use ferrymq_jms::*;

#[derive(Default)]
pub(crate) struct RecordingBroker {
    pub(crate) commands: Vec<String>,
    pub(crate) requests: Vec<Subscribe>,
    pub(crate) request_ids: u64,
}

impl RecordingBroker {
    fn record(&mut self, command: String) -> Result<(), Refusal> {
        self.commands.push(command);
        Ok(())
    }

    fn request_id(&mut self, command: String) -> RequestId {
        self.commands.push(command);
        self.request_ids += 1;
        RequestId(self.request_ids)
    }
}

impl Broker for RecordingBroker {
    fn greet(&mut self, _: Option<&str>) -> Result<(), Refusal> {
        Ok(())
    }

    fn identify(&mut self, _: &str, _: bool) -> Result<(), Refusal> {
        Ok(())
    }

    fn make_refusals_fatal(&mut self) {}

    fn resolve(&mut self, address: &str, hint: Option<Kind>) -> Result<Address, Refusal> {
        self.record(format!("resolve {address}"))?;
        Address::parse_with_options(address, |_| hint.unwrap_or(Kind::Queue))
    }

    fn check_target(&mut self, _: &Address) -> Result<(), Refusal> {
        Ok(())
    }

    fn create_temporary(&mut self, kind: Kind) -> Result<Destination, Refusal> {
        Ok(Destination::new(kind, "t"))
    }

    fn delete_temporary(&mut self, destination: &Destination) {
        self.commands.push(format!("delete {destination}"));
    }

    fn send(&mut self, to: &Address, _: IncomingMessage, _: Option<TransactionId>) -> RequestId {
        self.request_id(format!("send {to}"))
    }

    fn barrier(&mut self) -> RequestId {
        self.request_id("barrier".into())
    }

    fn subscribe(&mut self, request: Subscribe) -> Result<ConsumerId, Refusal> {
        self.requests.push(request);
        Ok(ConsumerId(self.requests.len() as u64 - 1))
    }

    fn grant(&mut self, _: ConsumerId, credit: u32, drain: bool) {
        self.commands.push(format!("{} {credit}", if drain { "drain" } else { "grant" }));
    }

    fn find_delivery(&mut self, _: ConsumerId, _: MessageId) -> Option<Tag> {
        None
    }

    fn settle(
        &mut self,
        _: ConsumerId,
        tags: Range<Tag>,
        outcome: Outcome,
        _: Option<Enlistment>,
    ) -> Result<(), Refusal> {
        self.record(format!("settle {tags:?} {outcome:?}"))
    }

    fn unsubscribe(&mut self, _: ConsumerId, detach_reason: DetachReason) {
        self.commands.push(format!("unsubscribe {detach_reason:?}"));
    }

    fn find_durable(&mut self, _: &SubscriptionName) -> Result<Subscribe, Refusal> {
        Err(ferrymq_jms::Condition::NotFound.because("there is none"))
    }

    fn delete_durable(&mut self, name: &SubscriptionName) -> Result<(), Refusal> {
        self.record(format!("delete {}", name.name))
    }

    fn begin(&mut self) -> Result<TransactionId, Refusal> {
        Ok(TransactionId(0))
    }

    fn commit(&mut self, _: TransactionId) -> RequestId {
        self.request_id("commit".into())
    }

    fn rollback(&mut self, _: TransactionId) -> Result<(), Refusal> {
        self.record("rollback".into())
    }
}
