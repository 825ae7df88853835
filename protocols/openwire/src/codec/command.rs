//! The commands, apart from messages and their dispatches. Each has the name and the fields of a class
//! in the Java client.
#![expect(missing_docs, reason = "a field without a comment is that of the Java class")]

use std::borrow::Cow;

use super::structure::structures;
use super::{
    Absent, BrokerId, ConnectionId, ConsumerId, Exception, MessageId, ObjectId, ProducerId,
    SessionId, Skipped, Text, TransactionId, Version, WireDestination, Xid,
};

/// The brokers that a command has passed through, which only a network of Classic brokers uses.
pub type BrokerPath<'a> = Skipped<BrokerId<'a>>;

structures! {
    /// Introduces a broker.
    BrokerInfo<'a> = BROKER_INFO {
        broker_id: BrokerId<'a>,
        url: Option<Text<'a>>,
        peers: Absent,
        name: Option<Text<'a>>,
        /// Five flags and three values that only other Classic brokers read.
        network: ((bool, bool, bool, bool, bool), i64, Absent, Absent),
    }

    /// Logs in, and opens the connection.
    #[derive(Default)]
    ConnectionInfo<'a> = CONNECTION_INFO {
        connection_id: ConnectionId<'a>,
        client_id: Option<Cow<'a, str>>,
        password: Option<Cow<'a, str>>,
        user_name: Option<Cow<'a, str>>,
        broker_path: BrokerPath<'a>,
        broker_master_connector: bool,
        manageable: bool,
        client_master: bool,
        /// Whether the client reconnects by itself, and then repeats its unanswered commands.
        fault_tolerant: bool,
        failover_reconnect: bool,
        client_ip: Option<Text<'a>>,
    }

    /// Announces a session.
    SessionInfo<'a> = SESSION_INFO {
        session_id: SessionId<'a>,
    }

    /// Creates a consumer.
    #[derive(Default)]
    ConsumerInfo<'a> = CONSUMER_INFO {
        consumer_id: ConsumerId<'a>,
        browser: bool,
        destination: WireDestination<'a>,
        prefetch_size: i32,
        maximum_pending_message_limit: i32,
        dispatch_async: bool,
        selector: Option<Cow<'a, str>>,
        client_id: Option<Text<'a>> where has_v10_fields,
        subscription_name: Option<Cow<'a, str>>,
        no_local: bool,
        exclusive: bool,
        retroactive: bool,
        priority: i8,
        broker_path: BrokerPath<'a>,
        additional_predicate: Absent,
        network_subscription: bool,
        optimized_acknowledge: bool,
        no_range_acks: bool,
        network_consumer_path: Skipped<ConsumerId<'a>>,
    }

    /// Creates a producer.
    #[derive(Default)]
    ProducerInfo<'a> = PRODUCER_INFO {
        producer_id: ProducerId<'a>,
        destination: Option<WireDestination<'a>>,
        broker_path: BrokerPath<'a>,
        dispatch_async: bool,
        /// If this is positive, each asynchronous send is answered with a [`ProducerAck`].
        window_size: i32,
    }

    /// Begins or ends a transaction.
    TransactionInfo<'a> = TRANSACTION_INFO {
        connection_id: Option<ConnectionId<'a>>,
        transaction_id: Option<TransactionId<'a>>,
        /// One of this type's constants.
        operation: u8,
    }

    /// Creates or deletes a destination. It is also the content of an advisory.
    DestinationInfo<'a> = DESTINATION_INFO {
        connection_id: Option<ConnectionId<'a>>,
        destination: WireDestination<'a>,
        is_removal: bool,
        timeout: i64,
        broker_path: BrokerPath<'a>,
    }

    /// Deletes a durable subscription.
    RemoveSubscriptionInfo<'a> = REMOVE_SUBSCRIPTION_INFO {
        connection_id: Option<ConnectionId<'a>>,
        subscription_name: Cow<'a, str>,
        client_id: Option<Cow<'a, str>>,
    }

    /// A heart-beat.
    KeepAliveInfo = KEEP_ALIVE_INFO {}

    /// Announces that the sender is about to close the socket.
    ShutdownInfo = SHUTDOWN_INFO {}

    /// Closes a consumer, a producer, a session or the connection.
    RemoveInfo<'a> = REMOVE_INFO {
        object_id: ObjectId<'a>,
        /// The broker's sequence number of the last message that the program has seen. It is -1 if
        /// there was none, and 0 or -2 if the client does not know.
        last_delivered_sequence_id: i64,
    }

    /// Reports an error that no response can carry.
    ConnectionError<'a> = CONNECTION_ERROR {
        exception: Option<Exception<'a>>,
        connection_id: Option<ConnectionId<'a>>,
    }

    /// From a client, changes a consumer's prefetch. From the broker, closes a consumer.
    #[derive(Default)]
    ConsumerControl<'a> = CONSUMER_CONTROL {
        destination: Option<WireDestination<'a>>,
        close: bool,
        consumer_id: ConsumerId<'a>,
        prefetch: i32,
        flush: bool,
        start: bool,
        stop: bool,
    }

    /// Frees `size` bytes of a producer's window.
    ProducerAck<'a> = PRODUCER_ACK {
        producer_id: ProducerId<'a>,
        size: i32,
    }

    /// Asks for one message for a consumer whose prefetch is zero.
    MessagePull<'a> = MESSAGE_PULL {
        consumer_id: ConsumerId<'a>,
        destination: Option<WireDestination<'a>>,
        /// How many milliseconds to wait. Zero means for ever, and a negative value not at all.
        timeout: i64,
        correlation_id: Option<Text<'a>>,
        message_id: Option<MessageId<'a>>,
    }

    /// Acknowledges a range of one consumer's dispatches.
    #[derive(Default)]
    MessageAck<'a> = MESSAGE_ACK {
        destination: Option<WireDestination<'a>>,
        transaction_id: Option<TransactionId<'a>>,
        consumer_id: ConsumerId<'a>,
        /// One of this type's constants.
        ack_type: u8,
        first_message_id: Option<MessageId<'a>>,
        last_message_id: Option<MessageId<'a>>,
        message_count: i32,
        poison_cause: Option<Exception<'a>>,
    }

    /// Reports that a command has succeeded.
    Response = RESPONSE {
        correlation_id: i32,
    }

    /// Reports that a command has failed.
    ExceptionResponse<'a> = EXCEPTION_RESPONSE {
        correlation_id: i32,
        exception: Exception<'a>,
    }

    /// Answers [`TransactionInfo::RECOVER`].
    DataArrayResponse<'a> = DATA_ARRAY_RESPONSE {
        correlation_id: i32,
        data: Vec<Xid<'a>>,
    }

    /// Answers [`TransactionInfo::PREPARE`].
    IntegerResponse = INTEGER_RESPONSE {
        correlation_id: i32,
        result: i32,
    }
}

impl TransactionInfo<'_> {
    pub const BEGIN: u8 = 0;
    pub const PREPARE: u8 = 1;
    pub const COMMIT_ONE_PHASE: u8 = 2;
    pub const COMMIT_TWO_PHASE: u8 = 3;
    pub const ROLLBACK: u8 = 4;
    pub const RECOVER: u8 = 5;
    pub const FORGET: u8 = 6;
    pub const END: u8 = 7;
}

impl MessageAck<'_> {
    /// The program has seen the messages. This settles nothing, but makes room for more.
    pub const DELIVERED: u8 = 0;
    /// The client has given up on the messages.
    pub const POISON: u8 = 1;
    /// The messages have been consumed.
    pub const STANDARD: u8 = 2;
    /// The client delivers the messages again from its own buffer.
    pub const REDELIVERED: u8 = 3;
    /// Only the last message has been consumed.
    pub const INDIVIDUAL: u8 = 4;
    /// The messages expired in the client's buffer.
    pub const EXPIRED: u8 = 6;
}
