//! Fuzzes addresses and message ids. Formatting one and parsing the result must give the same
//! value.

use ferrymq_jms::{Address, Id, Kind};

pub(super) const DICTIONARY: &str = "/queue/ /topic/ queue:// topic:// /queues/ /amq/queue/ /exchange/ \
    /exchanges/ amq.topic amq.default amq.fanout /remote-temp-queue/ temp-topic:// /temp-queue/ \
    Consumer. .VirtualTopic. :: %2F %2C %3A %20 %25 .* .> .# ?exclusive=true ActiveMQ.Advisory. \
    ?consumer.selector= &ring-size= &consumer.priority= &routing-type=MULTICAST \
    ID:ferrymq- ID:AMQP_UUID: ID:AMQP_ULONG: ID:AMQP_BINARY: ID:AMQP_STRING:";

pub(super) fn seeds() -> Vec<Vec<u8>> {
    let texts = "/queue/a topic://a.*,b /queues/a%2Cb t::q Consumer.q.VirtualTopic.x \
        /exchange/logs/a.# temp-queue://x a?exclusive=true ID:ferrymq-1-2/ID:AMQP_ULONG:7 \
        ID:AMQP_BINARY:00FF ID:AMQP_UUID:00000000-0000-0000-0000-000000000001";
    texts.split(' ').map(Vec::from).collect()
}

pub(super) fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    for id in [Id::from_text(text.into()), Id::String(text.into())] {
        assert_eq!(Id::from_text(id.to_string().into()), id);
    }
    for kind in [Kind::Queue, Kind::Topic] {
        let Ok(address) = Address::parse_with_options(text, |_| kind) else { continue };
        let written = address.to_string();
        let read = Address::parse(&written, |_| panic!("{written:?} does not say its kind"));
        assert_eq!(read.as_ref().map(Address::targets), Ok(address.targets()), "{written:?}");
    }
}
