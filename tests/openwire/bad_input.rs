//! Tests that bad input gets an error that names its cause, and harms nothing else.

use ferrymq_jms::{Kind, Value};
use ferrymq_openwire::codec::command::{DestinationInfo, MessageAck, ShutdownInfo};
use ferrymq_openwire::codec::primitive::{TextForm, write_map};
use ferrymq_openwire::codec::{Exception, MessageTail, WireMessage, type_code};

use crate::client::*;
use crate::common::{Broker, Stomp, Users};

fn map(entries: &[(Value<'_>, Value<'_>)]) -> Vec<u8> {
    let mut bytes = Vec::new();
    write_map(&mut bytes, entries, TextForm::Modified);
    bytes
}

#[test]
fn a_bad_message_is_refused_and_its_connection_goes_on() {
    let broker = Broker::with_settings("[limits]\nmessage_size = 100000\nelements = 2000");
    let mut client = OpenWire::connect(&broker);
    let deep = (0..100).fold(Value::Null, |inner, _| Value::List(vec![inner]));
    let many: Vec<_> = (0..1001).map(|n| (n.to_string().into(), Value::Null)).collect();
    for (properties, cause) in [
        (map(&[("k".into(), deep.clone())]), "nested deeper"),
        (map(&many), "1001 properties"),
        (map(&[("k".into(), 1.into()), ("k".into(), 2.into())]), "\"k\" is repeated"),
        // These are the two encodings of one name.
        (b"\0\0\0\x02\0\x01\0\0\0\x02\xc0\x80\0".to_vec(), "\"\\0\" is repeated"),
        (map(&[("AMQ_SCHEDULED_DELAY".into(), "soon".into())]), "whole milliseconds"),
        (b"\0\0\0\x01\0\x01k\x63".to_vec(), "type code 99"),
        (b"\0\0\0\x01\0\x01k\x0a\x7f\xff\xff\xff".to_vec(), "more bytes than there are"),
    ] {
        let tail = MessageTail { properties: Some(&properties), ..MessageTail::default() };
        assert_refused(client.send(&WireMessage { tail, ..message(b"") }), cause);
    }
    for (type_code, content, compressed, cause) in [
        (type_code::MAP_MESSAGE, zlib(&map(&[("k".into(), deep)])), true, "nested deeper"),
        (type_code::STREAM_MESSAGE, vec![0; 2001], false, "more values than the limit"),
        (type_code::TEXT_MESSAGE, zlib(&[0; 100_001]), true, "expands past the limit"),
        (type_code::TEXT_MESSAGE, zlib(&[1; 1000])[..10].to_vec(), true, "damaged"),
        (type_code::BYTES_MESSAGE, vec![0; 300_000], false, "passes the limit of 100000"),
    ] {
        let tail = MessageTail { compressed, ..MessageTail::default() };
        assert_refused(client.send(&WireMessage { type_code, tail, ..message(&content) }), cause);
    }
    client.send(&message(b"good")).unwrap();
    assert_eq!(Stomp::consumer(&broker, "q", &[]).receive().text(), "good");
}

#[test]
fn a_frame_that_breaks_the_protocol_closes_the_connection_with_its_cause() {
    let broker = Broker::start();
    for (is_logged_in, frame, cause) in [
        (false, &b"\0\0\0\x06\x04\0\0\0\x01\0"[..], "must be ConnectionInfo"),
        (false, b"\0\x01\0\0\x03", "passes the limit"),
        (false, b"\0\0\0\x06\x02\0\0\0\x01\0", "cannot join a network of ActiveMQ brokers"),
        (true, b"\xff\xff\xff\xff", "no positive length"),
        (true, b"\x7f\0\0\0\x05", "passes the limit"),
        (true, b"\0\0\0\x08\x16\0\0\0\x01\0\x01\x07", "type code 7"),
    ] {
        let mut client = match is_logged_in {
            true => OpenWire::connect(&broker),
            false => OpenWire::dial(&broker, 12),
        };
        client.write_with(|out| out.extend(frame));
        assert_refused(client.answer(), cause);
        client.expect_close();
    }
    assert_refused(OpenWire::dial(&broker, 7).answer(), "version 7 is too old");
}

#[test]
fn a_class_name_from_a_client_reaches_no_other_client() {
    let broker = Broker::start();
    let mut client = OpenWire::connect(&broker);
    client.send(&message(b"poison")).unwrap();
    client.subscribe(Kind::Queue, "q", 1).unwrap();
    let frame = client.receive();
    let cause = Exception { class: "org.example.Gadget".into(), message: Some("no good".into()) };
    let ack = MessageAck {
        ack_type: MessageAck::POISON,
        last_message_id: Some(dispatched(&frame).head.message_id),
        poison_cause: Some(cause),
        ..MessageAck::default()
    };
    client.request(&ack).unwrap();
    let mut reader = OpenWire::connect(&broker);
    reader.subscribe(Kind::Queue, "DLQ.q", 1).unwrap();
    let letter = String::from_utf8_lossy(&reader.receive()).into_owned();
    assert!(letter.contains("no good") && !letter.contains("Gadget"), "{letter:?}");
}

#[test]
fn a_guessed_id_gives_neither_a_connection_nor_its_temporary_queue() {
    let users = Users::of(&[&["ann", "--admin"], &["bob", "--admin"]]);
    let broker = Broker::with_settings(&users.setting());
    let [mut ann, mut bob, mut thief] = [(); 3].map(|()| OpenWire::dial(&broker, 12));
    ann.log_in(Some("ann"), false).unwrap();
    bob.log_in(Some("bob"), false).unwrap();
    let name = format!("{}:1", ann.id);
    let info = |is_removal| DestinationInfo {
        connection_id: None,
        destination: destination(Kind::TemporaryQueue, &name),
        is_removal,
        timeout: 0,
        broker_path: Default::default(),
    };
    assert_refused(bob.request(&info(false)), "JMSSecurityException");
    ann.request(&info(false)).unwrap();
    assert_refused(bob.subscribe(Kind::TemporaryQueue, &name, 1), "JMSSecurityException");
    bob.request(&info(true)).unwrap();
    thief.id = ann.id.clone();
    assert!(thief.log_in(Some("bob"), true).is_err());
    ann.subscribe(Kind::TemporaryQueue, &name, 1).unwrap();

    let mut late_thief = OpenWire::dial(&broker, 12);
    late_thief.id = ann.id.clone();
    ann.request(&ShutdownInfo {}).unwrap();
    ann.expect_close();
    assert_refused(late_thief.log_in(Some("bob"), false), "in use by another user");
}
